// A reader's marks: kept in the browser as they are made, and saved to and loaded from marks.csv.
//
// Each mark has a storage key of its own, so that two tabs cannot overwrite each other's. The key names the run
// and the result, because some browsers give all local files one store.

const CALLS = ["right", "wrong", "unsure"];
const COLUMNS = [
  ...["path", "label", "patient", "study", "view", "frame", "slice", "x", "y", "width", "height"],
  ...["mark", "predicted", "finding", "source", "time", "run", "result", "findings"],
];
const CLASSES = [...new Set([NORMAL, ...(gravity.size ? gravity.keys() : ["benign", "cancer"])])].filter(
  (name) => gravity.has(name) || inputs.some((input) => input.slices),
);
const MOST_BYTES = 64 << 20;

// Two runs of an earlier release can have one id, so there the page's path tells them apart.
const OWN = run.unique ? run.id : run.id + location.pathname;
const UNSAVED = `radedge unsaved ${OWN}`;
const RUNS_HERE = `radedge runs ${location.pathname}`;

const marks = new Map(); // By item id: its cells.
const keeping = { orphans: new Map(), unkept: new Map(), unsaved: false, changedHere: false, onChange() {} };

const inputsById = new Map(inputs.filter(isDone).map((input) => [input.id, input]));

function itemWithId(id) {
  const input = inputsById.get(id.split("-")[0]);
  return input && itemsOf(input).find((item) => item.id === id);
}

/** Whether the browser did it. Storage can be switched off, or full. */
function stored(change) {
  try {
    change(localStorage);
    return true;
  } catch {
    byId("alarm").hidden = false;
    return false;
  }
}

/** Orphans were made on a result that has changed since, or on a run that this one replaced. */
function readMarks() {
  marks.clear();
  keeping.orphans.clear();
  stored((storage) => {
    const runs = new Set([...JSON.parse(storage.getItem(RUNS_HERE) ?? "[]"), OWN]);
    keeping.unsaved = keeping.unkept.size > 0 || storage.getItem(UNSAVED) !== null;
    for (const key of Object.keys(storage)) {
      const [, runId, id] = key.match(/^radedge mark (\S+) (\S+)$/) ?? [];
      if (!runs.has(runId)) continue;
      const values = JSON.parse(storage.getItem(key));
      const cells = Object.fromEntries(COLUMNS.map((column, index) => [column, values[index]]));
      if (runId === OWN && itemWithId(id)) marks.set(id, cells);
      else keeping.orphans.set(key, cells);
    }
    storage.setItem(RUNS_HERE, JSON.stringify([...runs]));
  });
  for (const [id, cells] of keeping.unkept) cells ? marks.set(id, cells) : marks.delete(id);
}

/** The class that the model called. It is empty if the model finds lesions and does not classify them. */
const calledBy = ({ label }) => (gravity.has(label) ? label : label === UNCLASSIFIED ? "" : NORMAL);

function cellsOf(item, { mark, label, time }) {
  const { input, finding } = item;
  const relative = run.working_folder && !/^(\/|pacs:)/.test(input.source);
  // A box stands for a true lesion, so one that was dismissed has none.
  const [x, y, right, bottom] = finding && label !== NORMAL ? finding.box : [];
  const shown = input.review?.runs.flat() ?? [];
  return {
    ...{ mark, label, time, patient: input.patient, study: input.study, view: input.view, source: input.source },
    ...{ predicted: item.label, finding: finding?.number, findings: input.findings?.length, run: run.id, result: item.id },
    ...(x !== undefined && { x, y, width: right - x, height: bottom - y }),
    path: relative ? `${run.working_folder}/${input.source}` : input.source,
    frame: framesOf(input) > 1 ? input.frame : undefined,
    slice: input.slices && (finding?.slice ?? shown[shown.length >> 1] ?? input.slices >> 1),
  };
}

/** With no `call`, the mark is removed. */
function putMark(item, call) {
  const [key, cells] = [`radedge mark ${OWN} ${item.id}`, call && cellsOf(item, call)];
  if (cells) marks.set(item.id, cells);
  else marks.delete(item.id);
  const kept = stored((storage) => {
    storage.setItem(UNSAVED, "");
    if (cells) storage.setItem(key, JSON.stringify(COLUMNS.map((column) => cells[column] ?? "")));
    else storage.removeItem(key);
  });
  if (kept) keeping.unkept.delete(item.id);
  else keeping.unkept.set(item.id, cells);
  keeping.unsaved = keeping.changedHere = true;
}

/** A call and a true class that agree. A class settles the call, and "right" settles the class. */
function agreed(item, mark, label) {
  const called = calledBy(item);
  if (mark === "unsure") return { mark, label: "" };
  if (label) return { mark: label === called || (!called && label !== NORMAL) ? "right" : "wrong", label };
  return { mark, label: mark === "right" ? called : "" };
}

function setMark(item, mark, label) {
  putMark(item, (mark || label) && { ...agreed(item, mark, label), time: new Date().toISOString() });
  keeping.onChange();
}

/** A view is reviewed once its findings are, so its own mark is needed only if it has none. */
const neededOf = (input) => (!isDone(input) ? [] : input.findings ? itemsOf(input).slice(0, -1) : itemsOf(input));

function isSettled(item) {
  const cells = marks.get(item.id);
  return Boolean(cells && (cells.mark !== "wrong" || cells.label));
}

// The file

// As `as_text` in readers/tables.py, which keeps a spreadsheet from running a cell.
const FORMULA = /^[\s']*[=+\-@\uff1d\uff0b\uff0d\uff20]/;

function download(name, table) {
  const cell = (value) => {
    const text = FORMULA.test(value ?? "") ? `'${value}` : String(value ?? "");
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  const lines = [COLUMNS, ...table.map((cells) => COLUMNS.map((column) => cells[column]))];
  const text = lines.map((values) => `${values.map(cell).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(element("a"), { href, download: name }).click();
}

/** In the worklist's order, and with each file's path as it is now. */
function saveMarks() {
  const items = rows.flatMap((row) => row.group.flatMap(itemsOf)).filter((item) => marks.has(item.id));
  download("marks.csv", items.map((item) => cellsOf(item, marks.get(item.id))));
  noteSaved();
  keeping.onChange();
}

function noteSaved() {
  stored((storage) => storage.removeItem(UNSAVED));
  keeping.unsaved = keeping.changedHere = false;
}

const saveOrphans = () => download("earlier-marks.csv", [...keeping.orphans.values()]);

function discardOrphans() {
  stored((storage) => keeping.orphans.forEach((_, key) => storage.removeItem(key)));
  keeping.orphans.clear();
  keeping.onChange();
}

function parseTable(text, delimiter) {
  const cell = new RegExp(`(?:"([^"]*(?:""[^"]*)*)"|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`, "gy");
  const table = [[]];
  for (const [, quoted, plain, end] of text.matchAll(cell)) {
    table.at(-1).push((quoted?.replaceAll('""', '"') ?? plain).trim().replace(/^'/, ""));
    if (end !== delimiter) table.push([]);
  }
  return table;
}

/** The rows of a table as a spreadsheet may have saved it, or nothing if it is no table of marks. */
function parseMarks(bytes) {
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  const text = new TextDecoder(encoding).decode(bytes);
  const wanted = ["mark", "label", "time", "run", "result"];
  for (const delimiter of ",;\t") {
    const table = parseTable(text, delimiter);
    const places = (cells) => wanted.map((column) => cells.map(folded).indexOf(column));
    const top = table.slice(0, 20).findIndex((cells) => !places(cells).includes(-1));
    if (top < 0) continue;
    const header = places(table[top]);
    const filled = table.slice(top + 1).filter((cells) => cells.some(Boolean));
    return filled.map((cells) => header.map((place) => cells[place] ?? ""));
  }
}

/** Gives what to tell the reader. A mark that was made here later than the file's stays. */
async function loadMarks(file) {
  const table = file.size <= MOST_BYTES && parseMarks(new Uint8Array(await file.arrayBuffer()));
  if (!table) return `${file.name} is not a table of marks. Choose the marks.csv that "Save marks" wrote.`;
  const [counts, hadNone] = [new Map(), !marks.size];
  const load = ([mark, name, time, runId, id]) => {
    const [item, label] = [itemWithId(id), CLASSES.find((each) => folded(each) === folded(name))];
    if (runId !== run.id) return "left out, from another run";
    if (!item) return "left out, for a result that has changed or gone";
    if (!CALLS.includes(folded(mark))) return "left out, with a mark that is not right, wrong or unsure";
    if (name && !label) return `left out, with a class that is none of ${CLASSES.join(", ")}`;
    if (Date.parse(marks.get(id)?.time) > Date.parse(time)) return "left out, marked again here since";
    putMark(item, { ...agreed(item, folded(mark), label), time });
    return "loaded";
  };
  for (const outcome of table.map(load)) counts.set(outcome, (counts.get(outcome) || 0) + 1);
  if (hadNone) noteSaved(); // The file has them all.
  keeping.onChange();
  const said = [...counts].map(([outcome, count]) => `${counted(count, "mark")} ${outcome}`);
  return `${file.name}: ${said.join("; ") || "it has no marks"}.`;
}

addEventListener("storage", () => {
  readMarks();
  keeping.onChange();
});
// A private window, or a browser that clears its data on closing, would lose them.
addEventListener("beforeunload", (event) => {
  if (keeping.changedHere && keeping.unsaved) event.preventDefault();
});
