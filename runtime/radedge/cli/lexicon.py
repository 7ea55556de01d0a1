"""``radedge lexicon``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from radedge.cli.options import BundlePath, Copy, Device, Engine, Images, Precision, Rank
from radedge.cli.terminal import counter, printable, say, say_running, show
from radedge.errors import InputError, UsageError

if TYPE_CHECKING:
    from radedge.bundle import Bundle
    from radedge.pipelines.radformer.lexicon import Lexicon
    from radedge.pipelines.radformer.lexicon_fitting import AnnotatedImage, Evidence, Observation, Words
    from radedge.pipelines.radformer.model import RadFormerModel


def lexicon(
    bundle: BundlePath,
    table: Annotated[
        Path | None, typer.Argument(metavar="TABLE", help="A CSV table with the columns path and terms.")
    ] = None,
    images: Images = None,
    output: Copy = None,
    rank: Rank = "contribution",
    epsilon: Annotated[
        float, typer.Option(help="A word counts if its weight is within this fraction of the image's best.")
    ] = 0.1,
    force: Annotated[bool, typer.Option("--force", help="Replace the bundle's lexicon.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take the lexicon out. Give no TABLE.")] = False,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
) -> None:
    """Name an ultrasound bundle's visual words. It takes images with radiological terms."""
    from radedge.bundle import Bundle
    from radedge.bundle.rewrite import check_rewritable, rewrite
    from radedge.pipelines.loading import load
    from radedge.pipelines.radformer.lexicon import KEY, Lexicon, with_lexicon, word_count
    from radedge.pipelines.radformer.lexicon_fitting import Evidence, map_terms, read_annotated
    from radedge.pipelines.radformer.settings import PIPELINE, Settings

    if remove == (table is not None):
        raise UsageError("Give either a TABLE of images and their terms, or --remove.")
    if not 0 <= epsilon < 1:
        raise UsageError(f"--epsilon is {epsilon:g}. Give a fraction from 0 to below 1, such as 0.1.")
    opened = Bundle.open(bundle)
    if opened.manifest.pipeline != PIPELINE:
        raise UsageError(f"{opened.path}: the bundle has no visual words. Give an ultrasound bundle.")
    if table is None:
        _remove(opened, output)
        return
    classes = Settings.of(opened).classes
    check_rewritable(opened, output)
    if KEY in opened.manifest.settings and not (force or output):
        raise UsageError(f"{opened.path}: it has a lexicon. Replace it with --force, or add -o for a copy.")
    annotated = read_annotated(table, images)

    # Without its old lexicon, which may be damaged; and with every word, so that none within epsilon is cut.
    bare, words = Bundle(opened.path, with_lexicon(opened.manifest, None)), word_count(opened)
    with load(bare, device, precision, engine=engine, rank=rank, words=words, pipeline="radformer") as model:
        observations = list(_look(model, annotated, epsilon))
    fitted, held_out = ([each for each in observations if each.held_out == held] for held in (False, True))
    solved = map_terms(fitted)
    evidence = {
        t: {word: Evidence.of(word, t, held_out) for word in sorted(ids)} for t, ids in solved.items()
    }
    tested = any(image.held_out for image in annotated)
    kept = {term: [w for w, e in words.items() if e.holds or not tested] for term, words in evidence.items()}
    made = Lexicon(rank, epsilon, {term: ids for term, ids in kept.items() if ids})
    notice = opened.manifest.notice.splitlines()
    for line in (
        *notice,
        *_terms(annotated, fitted, solved),
        *(_tests(evidence) if tested else ()),
        *_words(made, fitted, classes),
    ):
        show(line)
    failed = len(annotated) - len(observations)
    counts = f"{len(observations)} ok, {failed} failed."
    if not made.terms:
        say(f"{counts} No term got a word, so nothing was stored.")
        raise typer.Exit(1)
    folder = rewrite(opened, with_lexicon(opened.manifest, made), output)
    say(f"{counts} The lexicon is in {folder}")
    if rank != "contribution":
        say(f"Classify with --rank {rank} to see these words.")
    raise typer.Exit(1 if failed else 0)


def _remove(bundle: Bundle, output: Path | None) -> None:
    from radedge.bundle.rewrite import rewrite
    from radedge.pipelines.radformer.lexicon import KEY, with_lexicon

    if KEY in bundle.manifest.settings or output:
        say(f"{rewrite(bundle, with_lexicon(bundle.manifest, None), output)} now has no lexicon.")
    else:
        say(f"{bundle.path} has no lexicon, so nothing was changed.")


def _look(model: RadFormerModel, images: Sequence[AnnotatedImage], epsilon: float) -> Iterator[Observation]:
    say_running(model.provenance.to_dict())
    with counter("images") as advance:
        for image in images:
            try:
                yield image.look(model, epsilon)
            except InputError as error:
                say(printable(f"failed: {image.where}: {error}"))
            advance(1)


def _terms(
    images: Sequence[AnnotatedImage], observations: Sequence[Observation], solved: Mapping[str, Words]
) -> Iterator[str]:
    counts = Counter(term for observation in observations for term in observation.terms)
    yield "Terms"
    for term in sorted(
        {term for image in images if not image.held_out for term in image.terms}, key=str.casefold
    ):
        if solved.get(term):
            outcome = ", ".join(map(str, sorted(solved[term])))
        elif term in solved:
            outcome = "no word of its own. Add images, or raise --epsilon."
        elif counts[term]:
            company = {other for each in observations if term in each.terms for other in each.terms}
            others = ", ".join(sorted(company - solved.keys() - {term}))
            outcome = f"cannot be separated from {others}. Add an image that has it alone."
        else:
            outcome = "all its images failed."
        yield f"  {term} ({_images(counts[term])}): {outcome}"


def _tests(evidence: Mapping[str, Mapping[int, Evidence]]) -> Iterator[str]:
    yield "Words that keep their terms (in the top ten of held-out images with the term, and without it)"
    for term, words in evidence.items():
        held = (f"{w} ({e.hits}/{e.images}, {e.false_hits}/{e.others})" for w, e in words.items() if e.holds)
        yield f"  {term}: {', '.join(held) or 'none'}"


def _words(made: Lexicon, observations: Sequence[Observation], classes: Sequence[str]) -> Iterator[str]:
    from radedge.pipelines.radformer.lexicon_fitting import TOP, unmatched

    names = made.names()
    if shared := [word for word, terms in made.claims().items() if len(terms) > 1]:
        yield "Words with several terms"
        yield from (f"  {word}: {names[word]}" for word in shared)
    yield f"Frequent words with no term, by predicted class (share of images with the word in the top {TOP})"
    counts = Counter(observation.label for observation in observations)
    for label in filter(counts.get, classes):
        shares = ", ".join(f"{word} ({share:.0%})" for word, share in unmatched(observations, label, names))
        yield f"  {label} ({_images(counts[label])}): {shares or 'none'}"


def _images(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"
