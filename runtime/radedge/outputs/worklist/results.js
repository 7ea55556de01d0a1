// The run's data: inputs, the rows that group them by study, the items that can be marked, and the words for each.

const [run, inputs, [studies, titleList]] = ["run", "entries", "studies"].map((id) => JSON.parse(byId(id).textContent));
// What most inputs have in common is left out of the file.
const titles = new Map(titleList);
for (const input of inputs) {
  input.status ??= "ok";
  input.title ??= titles.get(input.view) || undefined;
}
const terms = run.terms;
const gravity = new Map(run.gravity);
const GRAVE = 2;
const UNCLASSIFIED = "unclassified";
const NORMAL = run.gravity.find(([, level]) => level === 0)?.[0] ?? "normal";

// Each input has one, as in the terminal's counts.
const STATUSES = new Map([
  ["ok", { name: "done" }],
  ["partial", { name: "done in part", tone: "warning" }],
  ["failed", { name: "failed", tone: "broken" }],
  ["declined", { name: "declined", tone: "warning" }],
  ["pending", { name: "pending", tone: "warning" }],
  ["skipped", { name: "skipped", tone: "absent" }],
]);
const UNANSWERED = ["failed", "declined", "pending", "skipped"];

const isDone = (input) => input.suspicion !== undefined;
const resultsOf = (input) => sum(input.labels || [], ([, count]) => count);
const unanswered = (input) => sum(UNANSWERED, (status) => input[status]);
const framesOf = (input) => resultsOf(input) + unanswered(input);
const viewOf = (input) => (input.title || "").replace(/ \(\d+\)$/, "");
const gravityOf = (label) => gravity.get(label) ?? (label === UNCLASSIFIED ? GRAVE : 0);
const toneOf = (label) => ["plain", "mild", "grave"][gravityOf(label)];

/** Of the verdict of an input, or of the row that it leads. */
function verdictChip(verdict, input) {
  if (!isDone(input)) return chip(STATUSES.get(input.status).tone, verdict);
  return chip(verdict.startsWith("incomplete: ") ? "warning" : toneOf(verdict), verdict);
}

const rows = studies.map(([places, verdict, strays], index) => {
  const group = places.map((place) => inputs[place]);
  return { group, verdict, strays, place: index + 1, key: JSON.stringify(group[0].study ?? [group[0].source]) };
});

// Two files with the same content have the same result, but each has its own mark.
const copies = new Map();
for (const input of inputs.filter(isDone)) {
  copies.set(input.id, (copies.get(input.id) || 0) + 1);
  if (copies.get(input.id) > 1) input.id += `c${copies.get(input.id)}`;
}

/** How many letters of folders all the sources share. The rest is what tells them apart. */
const sharedFolder = inputs.reduce((shared, { source }) => {
  while (!source.startsWith(shared)) shared = shared.slice(0, shared.lastIndexOf("/", shared.length - 2) + 1).replace(/^\/$/, "");
  return shared;
}, inputs[0]?.source.replace(/[^/]*$/, "") ?? "").length;

const fileOf = (input) => input.source.slice(sharedFolder) || input.source;
const nameOf = ({ group: [top] }) => top.study ?? fileOf(top);
const patientOf = (row) => row.group.find((input) => input.patient)?.patient;

// Items

function findingOf([number, label, probability, score, suspicion, slice, range, box, prototypes, rest, picture, seenAs]) {
  return { number, label, probability, score, suspicion, slice, range, box, prototypes, rest, picture, seenAs };
}

/** An input's findings, and then the input as a whole. One with no verdict has no `id`, and takes no mark. */
function itemsOf(input) {
  const item = (finding) => ({ input, finding, id: `${input.id}-${finding.number}`, label: finding.label });
  const whole = { input, id: input.id, label: input.label ?? input.verdict };
  return (input.items ??= [...(input.findings || []).map(findingOf).map(item), whole]);
}

function titleOf({ input, finding }) {
  const whole = input.slices ? "Whole view" : framesOf(input) > 1 ? "Clip" : "Image";
  return joined(input.title, finding ? `Finding ${finding.number}` : isDone(input) && whole);
}

function sizeOf({ input: { spacing }, finding }) {
  if (!spacing || !finding) return "";
  const [x0, y0, x1, y1] = finding.box;
  return `${Math.round((x1 - x0) * spacing[1])} × ${Math.round((y1 - y0) * spacing[0])} mm box`;
}

/** The file that holds a finding's slice, in a series of one file a slice. */
function sliceFileOf({ input, finding }) {
  const file = finding && input.files?.[finding.slice];
  if (!file) return "";
  return joined(input.source.replace(/[^/]*$/, "") + file.name, file.instance !== null && `Instance Number ${file.instance}`);
}

// Words

/** What is missing from some inputs' results, as pairs of a tone and a text. */
function caveats(group, strays = 0) {
  const count = (test) => group.filter(test).length;
  const frames = counted(sum(group, framesOf), terms.step_noun);
  const [failed, declined, skipped] = ["failed", "declined", "skipped"].map((key) => sum(group, (input) => input[key]));
  const others = group.length > 1 ? UNANSWERED.map((status) => [status, count((input) => input.status === status)]) : [];
  return [
    ...others.map(([status, n]) => n && [STATUSES.get(status).tone, `${number(n)} ${status}`]),
    strays && ["broken", `${strays > 1 ? counted(strays, "file") : "a file"} beside it failed`],
    failed && ["broken", `${number(failed)} of ${frames} failed`],
    !failed && count((input) => input.faults?.some(([status]) => status === "failed")) && ["broken", "failed in part"],
    declined && ["warning", `${number(declined)} of ${frames} declined`],
    skipped && ["absent", `${number(skipped)} of ${frames} skipped`],
    count((input) => input.truncated) && ["warning", "findings truncated"],
    count((input) => input.stride) && ["warning", "not every slice searched"],
  ].filter(Boolean);
}

const hasNotes = (row) => row.group.some((input) => input.notes);
const caveatChips = (group, strays) => caveats(group, strays).map(([tone, text]) => chip(tone, text));

function tally(group) {
  const counts = new Map();
  for (const [label, count] of group.flatMap((input) => input.labels || [])) {
    counts.set(label, (counts.get(label) || 0) + count);
  }
  const ordered = [...counts].sort(([a], [b]) => gravityOf(b) - gravityOf(a));
  return ordered.map(([label, count]) => `${number(count)} ${label}`).join(", ");
}

function contentOf(group) {
  const done = group.filter(isDone);
  if (!done.length) return joined(group[0].title, group[0].reason);
  const named = done.length <= 4 && done.every((input) => input.title);
  const views = named && done.map((input) => input.title).sort().join(", ");
  const files = (done[0].slices || done.length > 1) && counted(done.length, terms.input_noun);
  const results = sum(done, resultsOf);
  const found = (done[0].slices ? results : results > 1) && `${counted(results, terms.result_noun)}: ${tally(done)}`;
  return joined(views || files, found);
}

function suspicionOf(input) {
  if (!isDone(input)) return "no result";
  return input.labels || input.suspicion ? share(input.suspicion) : "0";
}

const searchable = (...texts) => folded(texts.flat().filter(Boolean).join(" | "));

function textOfInput(input) {
  const items = input.findings ? itemsOf(input) : [];
  return (input.text ??= searchable(
    [input.source, input.study, input.patient, input.view, input.title, input.verdict, input.reason, input.original],
    [STATUSES.get(input.status).name, suspicionOf(input)],
    input.notes,
    input.words?.map(([, , term]) => term),
    input.faults?.map(([, , reason]) => reason),
    items.flatMap((item) => [item.label, item.finding?.seenAs, sizeOf(item), sliceFileOf(item)]),
  ));
}

function textOfRow(row) {
  const missing = caveats(row.group, row.strays).map(([, text]) => text);
  return (row.text ??= searchable(row.verdict, contentOf(row.group), missing, hasNotes(row) && "notes"));
}
