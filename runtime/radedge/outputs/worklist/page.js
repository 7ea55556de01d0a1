"use strict";
// Text from the data goes through `printable`, and is never parsed as markup.

const ROWS_PER_PAGE = 100;
const INPUTS_AT_ONCE = 20; // An archive that reuses a study UID can put thousands in one row.
const GRAVE = 2;

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const inputs = JSON.parse(byId("entries").textContent);
const terms = run.terms;
const gravity = new Map(run.gravity);

// Text

// Controls, bidi overrides, invisible marks and lone surrogates. Some scripts need the two joiners.
const UNPRINTABLE = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.codePointAt(0);
    const byte = code >= 0xdc80 && code <= 0xdcff ? code - 0xdc00 : code; // Python's undecodable bytes.
    return byte < 0x100 ? `\\x${byte.toString(16).padStart(2, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) {
    if (child || child === 0) made.append(child instanceof Node ? child : printable(child));
  }
  return made;
}

function button(className, onClick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick: onClick });
}

const chip = (tone, text) => element("span", `chip ${tone}`, text);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + (value(item) || 0), 0);
const share = (value) => (value > 0.999 ? ">0.999" : value < 0.001 ? "<0.001" : value.toFixed(3));

// Rows

const isDone = (input) => input.status === "ok";
const isFailed = (input) => input.status === "failed";
const hasFault = (input, wanted) => (input.faults || []).some(([status]) => status === wanted);
const isIncomplete = (input) => input.truncated || hasFault(input, "failed") || hasFault(input, "declined");
const lacksVerdict = (input) => ["failed", "declined", "pending"].includes(input.status);
const hasStudy = (input) => input.study && input.study !== input.source; // A volume with none is named by its path.
// Each input has exactly one, so the counts add up.
const STATUSES = new Map([
  ["ok", (input) => isDone(input) && !isIncomplete(input)],
  ["incomplete", isIncomplete],
  ["failed", isFailed],
  ["declined", (input) => input.status === "declined"],
  ["pending", (input) => input.status === "pending"],
  ["skipped", (input) => input.status === "skipped"],
  ["duplicate", (input) => input.status === "duplicate"],
]);
const UNRANKED = ["failed", "declined", "pending", "skipped", "duplicate"];
const TONES = { failed: "broken", declined: "warning", pending: "warning" };
const toneOfStatus = (status) => TONES[status] ?? "absent";

const viewOf = (input) => (input.view || "").replace(/-\d+$/, ""); // A repeated view is "lcc-2".
const resultsOf = (input) => sum(input.labels || [], ([, count]) => count);
const unanswered = (input) => sum(UNRANKED, (status) => input[status]);
const gravityOf = (label) => gravity.get(label) ?? 1;
const toneOf = (label) => ["plain", "mild", "grave"][gravityOf(label)];

function bySuspicion(a, b) {
  if (a.rank && b.rank) return b.rank[0] - a.rank[0] || b.rank[1] - a.rank[1];
  return UNRANKED.indexOf(a.status) - UNRANKED.indexOf(b.status);
}

/** Of some inputs, most suspicious first. Where part is missing, only a grave verdict stands as it is. */
function verdictOf(group, strays = 0) {
  const { status } = group[0];
  if (status !== "ok") return { text: status, tone: toneOfStatus(status) };
  const labels = group.filter((input) => input.labels || gravity.has(input.verdict)).map((input) => input.verdict);
  const label = labels.reduce((best, each) => (gravityOf(each) > gravityOf(best) ? each : best), labels[0]);
  const text = label ?? group[0].verdict;
  const tone = labels.length ? toneOf(label) : "plain";
  const partial = strays || group.some((input) => lacksVerdict(input) || isIncomplete(input));
  return partial && tone !== "grave" ? { text: `incomplete: ${text}`, tone: "warning" } : { text, tone };
}

/** The folders that hold a file, nearest first. */
function foldersOf(path) {
  const parts = path.split("/");
  return parts.map((_, index) => parts.slice(0, -1 - index).join("/"));
}

/**
 * By study, how many files beside it failed before their own study was known. Such a file may belong to any study
 * in its folder. Where each series has a folder, it belongs to the one study that a folder further up holds.
 */
function countStrays() {
  const [beside, below, failures, strays] = [new Map(), new Map(), new Map(), new Map()];
  const add = (map, key, study) => map.set(key, (map.get(key) ?? new Set()).add(study));
  const failed = inputs.filter((input) => isFailed(input) && !hasStudy(input));
  for (const { source, study } of failed.length ? inputs.filter(hasStudy) : []) {
    add(beside, foldersOf(source)[0], study);
    for (const folder of foldersOf(source)) add(below, folder, study);
  }
  for (const folders of failed.map((input) => foldersOf(input.source))) {
    const nearest = below.get(folders.find((folder) => below.has(folder)));
    const studies = beside.get(folders[0]) ?? (nearest?.size === 1 && nearest);
    if (studies) failures.set(studies, (failures.get(studies) || 0) + 1);
  }
  for (const [studies, count] of failures) {
    for (const study of studies) strays.set(study, (strays.get(study) || 0) + count);
  }
  return strays;
}

function makeRows() {
  const [groups, straysOf] = [new Map(), countStrays()];
  for (const input of inputs.sort(bySuspicion)) {
    const key = input.study ?? input;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(input);
  }
  return [...groups].map(([key, group], index) => {
    const strays = straysOf.get(key);
    return { group, strays, place: index + 1, verdict: verdictOf(group, strays) };
  });
}

function searchable(input) {
  const named = (input.words || []).map(([, , term]) => term);
  const faults = (input.faults || []).map(([, , reason]) => reason);
  const texts = [input.source, input.study, input.view, input.reason, input.original, input.notes, named, faults];
  return printable(texts.flat().join(" ")).toLowerCase();
}

// A row, closed

/** What is missing from some inputs' results. */
function caveats(group, strays = 0) {
  const count = (test) => group.filter(test).length;
  const frames = sum(group, (input) => resultsOf(input) + unanswered(input));
  const [failed, declined, skipped] = ["failed", "declined", "skipped"].map((key) => sum(group, (input) => input[key]));
  const others = UNRANKED.map((status) => [status, group.length > 1 && count(STATUSES.get(status))]);
  return [
    ...others.map(([status, n]) => n && chip(toneOfStatus(status), `${number(n)} ${status}`)),
    strays && chip("broken", `${strays > 1 ? counted(strays, "file") : "a file"} beside it failed`),
    failed && chip("broken", `${number(failed)} of ${counted(frames, "frame")} failed`),
    !failed && count((input) => hasFault(input, "failed")) && chip("broken", "failed in part"),
    declined && chip("warning", `${number(declined)} of ${counted(frames, "frame")} declined`),
    skipped && chip("absent", `${counted(skipped, "frame")} skipped`),
    count((input) => input.truncated) && chip("warning", "findings truncated"),
    count((input) => input.stride) && chip("warning", "not every slice searched"),
    count((input) => input.notes) && chip("absent", "notes"),
  ].filter(Boolean);
}

function tally(group) {
  const counts = new Map();
  for (const [label, count] of group.flatMap((input) => input.labels || [])) {
    counts.set(label, (counts.get(label) || 0) + count);
  }
  const ordered = [...counts].sort(([a], [b]) => gravityOf(b) - gravityOf(a));
  return ordered.map(([label, count]) => `${number(count)} ${label}`).join(", ");
}

function content(group, strays) {
  if (!isDone(group[0])) return element("span", "reason", caveats(group, strays), group[0].reason);
  const done = group.filter(isDone);
  const views = done.length <= 4 && done.every((input) => input.view && input.view !== "unknown");
  const files = (done[0].slices || done.length > 1) && counted(done.length, terms.input_noun);
  const what = views ? done.map((input) => input.view).sort().join(" ") : files;
  const results = sum(done, resultsOf);
  const found = results && `${counted(results, terms.result_noun)}: ${tally(done)}`;
  return element("span", "", caveats(group, strays), [what, found].filter(Boolean).join(" · "));
}

function suspicionCell(input) {
  if (!input.rank) return element("span", "suspicion quiet", "no result");
  const bar = element("span", "bar");
  bar.style.setProperty("--share", `${100 * input.rank[0]}%`);
  return element("span", "suspicion", input.labels || input.rank[0] ? share(input.rank[0]) : "0", bar);
}

function rowElement({ group, strays, place, verdict }, matches) {
  const [top] = group;
  const name = element("span", "name", hasStudy(top) ? top.study : top.source.split("/").slice(-2).join("/"));
  name.title = printable(top.study ?? top.source);
  const cells = [
    element("span", "place", top.rank && number(place)),
    suspicionCell(top),
    element("span", "verdict", chip(verdict.tone, verdict.text)),
    name,
    content(group, strays),
  ];
  const row = element("details", "row", element("summary", "cells", cells));
  // What was filtered for comes first, so that it is in view in a large study.
  const open = () => row.append(inputList([...group.filter(matches), ...group.filter((input) => !matches(input))]));
  row.addEventListener("toggle", open, { once: true });
  return row;
}

// A row, open

function table(headings, rows) {
  const line = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  return element("table", "", line("th", headings), rows.map((cells) => line("td", cells)));
}

function card(url, description, ...parts) {
  const text = element("div", "", ...parts);
  if (!url) return element("div", "card", text);
  const image = Object.assign(element("img"), { loading: "lazy", alt: printable(description), src: url });
  const link = Object.assign(element("a", "", image), { href: url, target: "_blank" });
  image.onerror = () => link.replaceWith(element("p", "quiet", `The picture is missing: ${url}`));
  return element("div", "card", link, text);
}

function findingCard([label, probability, score, suspicion, slice, [first, end], box, prototypes, url, rest]) {
  const evidence = prototypes.map(([id, own, similarity, weight]) => [
    id, own, `${similarity.toFixed(2)} × ${weight.toFixed(2)} = ${(similarity * weight).toFixed(2)}`,
  ]);
  evidence.push(["The rest", "", rest.toFixed(2)]);
  return card(
    url, `The finding on slice ${slice + 1}, with the prototypes that decided its class`,
    element("h3", "", chip(toneOf(label), label), `Suspicion ${share(suspicion)}`),
    element("p", "", `Probability of ${label} ${share(probability)} · detection score ${score.toFixed(3)}`),
    element("p", "quiet", `Slice ${slice + 1}, seen on ${first + 1} to ${end} · box ${box.join(", ")}`),
    table(["Prototype", "Its class", `Similarity × weight to ${label}`], evidence),
  );
}

function volumeParts(input) {
  const findings = input.findings || [];
  const left = resultsOf(input) - findings.length;
  const facts = [
    input.stride && input.searched !== undefined
      ? `${number(input.searched)} of ${counted(input.slices, "slice")} searched`
      : counted(input.slices, "slice"),
    input.stride && `stride ${input.stride}`,
    input.region && `searched within ${input.region.join(", ")}`,
    tally([input]),
  ];
  return [
    element("p", "quiet", facts.filter(Boolean).join(" · ")),
    ...findings.map(findingCard),
    left > 0 && element("p", "", `${counted(left, "less suspicious finding")} not shown: see results.jsonl.`),
  ];
}

function frameParts(input) {
  const cine = resultsOf(input) > 1 || input.faults;
  const faults = input.faults || [];
  const left = unanswered(input) - faults.filter(([, frame]) => frame !== null).length;
  const words = input.words || [];
  const columns = words.some(([, , term]) => term) ? 3 : 2;
  return [
    cine && element("p", "quiet", `Frames: ${tally([input])}`),
    ...faults.map(([status, frame, reason]) =>
      element("p", "", element("b", "", `${frame === null ? "The file" : `Frame ${frame + 1}`} ${status}: `), reason)),
    left > 0 && element("p", "", `${counted(left, "more frame")} gave no result: see results.jsonl.`),
    card(
      input.picture, `Frame ${input.frame + 1}, with its region of interest and visual words`,
      element("h3", "", chip(toneOf(input.label), input.label), cine && `Frame ${input.frame + 1}, which decides the clip`),
      element("p", "", input.probabilities.map(([name, value]) => `${name} ${share(value)}`).join(" · ")),
      element("p", "quiet", `Log odds ${input.rank[1].toFixed(2)} · ROI ${input.box.join(", ")}`),
      words.length > 0 && table(["Word", "Weight", "Term"].slice(0, columns), words.map((word) => word.slice(0, columns))),
    ),
  ];
}

/** Of a pipeline whose details this page does not know. */
function plainParts(input) {
  return card(input.picture, `The picture of ${input.source}`, element("p", "", `Suspicion ${share(input.rank[0])}`));
}

function unansweredParts(input) {
  const showOriginal = () => {
    setFilters({ search: printable(input.original) });
    byId("search").focus();
  };
  return [
    element("p", "", input.reason),
    input.original && element("p", "", button("", showOriginal, "Find the original"), " ", input.original),
  ];
}

function inputSection(input) {
  const { tone, text } = verdictOf([input]);
  const parts = !isDone(input) ? unansweredParts : input.slices ? volumeParts : input.box ? frameParts : plainParts;
  return element(
    "section", "input",
    element("h2", "", chip(tone, text), caveats([input]), input.view && `${input.view} · `, element("bdi", "", input.source)),
    (input.notes || []).map((note) => element("p", "", element("b", "", "Note: "), note)),
    parts(input),
  );
}

function inputList(waiting) {
  const list = element("div", "inputs");
  const extend = () => {
    const sections = waiting.splice(0, INPUTS_AT_ONCE).map(inputSection);
    list.append(...sections);
    if (waiting.length) list.append(button("", showMore, `Show more (${number(waiting.length)} left)`));
    return sections[0];
  };
  const showMore = (event) => {
    event.currentTarget.remove();
    Object.assign(extend(), { tabIndex: -1 }).focus();
  };
  extend();
  return list;
}

// Filters and pages

const rows = makeRows();
const listing = { rows, matches: null, page: 1 };

function applyFilters() {
  const search = printable(byId("search").value.trim()).toLowerCase();
  const [show, view, least] = [byId("show").value, byId("view").value, Number(byId("least").value)];
  const status = STATUSES.get(show);
  listing.matches = (input) =>
    (!status || status(input)) &&
    (!view || `view ${viewOf(input)}` === view) &&
    (least <= 0 || input.rank?.[0] >= least) &&
    (!search || (input.searchable ??= searchable(input)).includes(search));
  listing.rows = rows.filter(
    (row) => (!show || status || `verdict ${row.verdict.text}` === show) && row.group.some(listing.matches),
  );
  for (const count of byId("counts").children) count.setAttribute("aria-pressed", count.value === show);
  showPage(1);
}

function setFilters(values) {
  for (const id of ["search", "show", "view", "least"]) byId(id).value = values[id] ?? "";
  applyFilters();
}

function showPage(wanted) {
  const total = listing.rows.length;
  const pages = Math.max(1, Math.ceil(total / ROWS_PER_PAGE));
  const page = (listing.page = Math.min(Math.max(1, Math.trunc(wanted) || 1), pages));
  const start = (page - 1) * ROWS_PER_PAGE;
  const shown = listing.rows.slice(start, start + ROWS_PER_PAGE);
  byId("rows").replaceChildren(...shown.map((row) => rowElement(row, listing.matches)));
  const hidden = total < rows.length ? ` (${number(rows.length - total)} filtered out)` : "";
  const range = total ? `Rows ${number(start + 1)} to ${number(start + shown.length)} of ${number(total)}` : "No rows";
  byId("range").textContent = range + hidden;
  Object.assign(byId("page"), { value: page, max: pages });
  byId("pages").textContent = `of ${number(pages)}`;
  // A button that was truly disabled would drop the keyboard's focus.
  byId("previous").setAttribute("aria-disabled", page === 1);
  byId("next").setAttribute("aria-disabled", page === pages);
}

function turnTo(page) {
  showPage(page);
  if (byId("columns").getBoundingClientRect().top < 0) byId("columns").scrollIntoView();
}

// The head of the page

function describeRun() {
  const title = `${terms.images[0].toUpperCase()}${terms.images.slice(1)} worklist`;
  document.title = `${run.complete ? "" : "Incomplete: "}${title}`;
  document.querySelector("h1").append(title);
  const { name, hash } = run.bundle;
  const facts = [`${name} (${hash.slice(0, 12)})`, `${run.engine} on ${run.device}`, `${run.precision}, gate: ${run.gate}`];
  byId("provenance").append(printable([...facts, run.radedge && `radedge ${run.radedge}`].filter(Boolean).join(" · ")));
  const positive = run.gravity.filter(([, level]) => level === GRAVE).map(([label]) => label).join(" or ");
  byId("suspicion").append(printable(terms.suspicion.split("{}").join(positive)));

  const strided = inputs.filter((input) => input.stride).length;
  const gate = run.gate === "failed" ? "failed its gate" : `has not passed its gate (${run.gate})`;
  const banners = [
    ["grave", !run.complete && "This run is incomplete: it was cut short or is still going. Inputs that it has not found yet are not listed."],
    ["grave", !["passed", "reference"].includes(run.gate) && `The ${run.precision} variant ${gate}. Its results may differ from FP32's.`],
    ["warning", run.any_image && "Nothing was declined (--any-image), so images that the model cannot judge have verdicts too."],
    ["warning", run.as_published && "Images were prepared as the model's authors did (--as-published), with none of radedge's safeguards."],
    ["warning", run.notice?.replace(/\s+/g, " ")],
    ["warning", strided && `Not every slice was searched in ${counted(strided, "volume")} (--stride). A lesion on few slices can be missed.`],
  ];
  for (const [tone, text] of banners) if (text) byId("banners").append(element("p", `banner ${tone}`, text));
}

function offerFilters() {
  const option = (value, text) => Object.assign(element("option", "", text), { value });
  const group = (label, options) => Object.assign(element("optgroup", "", options), { label });
  const names = { "": "inputs", ok: "done", incomplete: "done in part", duplicate: "duplicates" };
  const tones = { ...TONES, incomplete: "warning" };
  for (const status of ["", ...STATUSES.keys()]) {
    const count = status ? inputs.filter(STATUSES.get(status)).length : inputs.length;
    const parts = [element("b", "", number(count)), " ", names[status] ?? status];
    const tile = button(count && tones[status], () => setFilters({ show: status }), parts);
    if (count || status !== "pending") byId("counts").append(Object.assign(tile, { value: status }));
  }
  const verdicts = new Map();
  for (const { verdict } of rows.filter((row) => isDone(row.group[0]))) {
    verdicts.set(verdict.text, (verdicts.get(verdict.text) || 0) + 1);
  }
  byId("show").append(
    group("Study's verdict", [...verdicts].map(([text, count]) => option(`verdict ${text}`, `${text} (${number(count)})`))),
    group("Input's status", [...STATUSES.keys()].map((status) => option(status, names[status] ?? status))),
  );
  const views = [...new Set(inputs.map(viewOf))].filter(Boolean).sort();
  byId("view").append(...views.map((view) => option(`view ${view}`, view)));
  byId("view").parentElement.hidden = !views.length;

  byId("filters").oninput = applyFilters;
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => setFilters({});
  byId("previous").onclick = () => turnTo(listing.page - 1);
  byId("next").onclick = () => turnTo(listing.page + 1);
  byId("page").onchange = () => turnTo(Number(byId("page").value));
}

describeRun();
offerFilters();
applyFilters();
byId("loading").remove();
document.querySelector("main").hidden = false;
