// The list of studies with its filters and pages, the reader's place in the browser's history, and the start.

const ROWS_PER_PAGE = 100;
const FILTERS = ["search", "show", "view", "marked", "least"];

const listing = { rows, matches: () => true, page: 1, focused: null };

// Rows

function suspicionCell(input) {
  const bar = isDone(input) && element("span", "bar");
  if (bar) bar.style.setProperty("--share", `${100 * input.suspicion}%`);
  return element("span", bar ? "suspicion" : "suspicion quiet", suspicionOf(input), bar);
}

function reviewCell({ group }) {
  const made = group.flatMap(itemsOf).map((item) => marks.get(item.id)).filter(Boolean);
  const counts = CALLS.map((call) => [call, made.filter(({ mark }) => mark === call).length]);
  const left = group.flatMap(neededOf).filter((item) => !isSettled(item)).length;
  const chips = counts.map(([call, count]) => count && chip(`mark ${call}`, `${number(count)} ${call}`));
  return element("span", "review", chips, made.length && left && element("span", "quiet", `${number(left)} left`));
}

function rowElement(row) {
  const [top, patient] = [row.group[0], patientOf(row)];
  // A study's UID means nothing to a reader, so its patient or its most suspicious file comes first.
  const lead = patient ? element("b", "lead patient", patient) : top.study && element("bdi", "lead", fileOf(top));
  const chips = [...caveatChips(row.group, row.strays), ...(hasNotes(row) ? [chip("absent", "notes")] : [])];
  const made = button(
    "row cells",
    () => openRow(row),
    element("span", "place", isDone(top) && number(row.place)),
    suspicionCell(top),
    element("span", "verdict", verdictChip(row.verdict, top)),
    element("span", "names", lead, element("bdi", "name", nameOf(row))),
    element("span", "content", chips.length && element("span", "lead", chips), contentOf(row.group)),
    reviewCell(row),
  );
  return Object.assign(made, { row });
}

// Filters and pages

/** Takes "0.5", "0,5" and "50%". It is NaN for anything else. */
function leastSuspicion() {
  const [, digits, percent] = byId("least").value.trim().match(/^(\d*[.,]?\d*)\s*(%?)$/) ?? [];
  const value = Number(digits?.replace(",", ".").replace(/^\.$/, "")) / (percent ? 100 : 1);
  return value <= 1 ? value : NaN;
}

function hasReview(input, wanted) {
  if (wanted === "none") return !neededOf(input).every(isSettled);
  return itemsOf(input).some((item) => marks.get(item.id)?.mark === wanted);
}

/** One input must pass every filter. A verdict is the study's, unless a view is chosen: then it is that view's. */
function applyFilters() {
  const [show, view, marked] = ["show", "view", "marked"].map((id) => byId(id).value);
  const [search, least] = [folded(byId("search").value.trim()), leastSuspicion()];
  const shown = (value) => (value < 0.001 ? value : Number(value.toFixed(3)));
  const matches = (input, row) =>
    (!show || input.status === show || `verdict ${view ? input.verdict : row.verdict}` === show) &&
    (!view || viewOf(input) === view) &&
    (!marked || hasReview(input, marked)) &&
    (!least || (isDone(input) && shown(input.suspicion) >= least - 1e-9));
  const found = (input) => !search || textOfInput(input).includes(search);
  listing.matches = (input, row) => matches(input, row) && found(input);
  listing.rows = rows.filter((row) =>
    row.group.some((input) => matches(input, row) && (found(input) || (!view && textOfRow(row).includes(search)))));
  byId("least").setAttribute("aria-invalid", Number.isNaN(least));
  for (const count of byId("counts").children) press(count, count.value === show);
}

function setFilters(values) {
  for (const id of FILTERS) byId(id).value = values[id] ?? "";
  applyFilters();
}

function showPage(wanted) {
  const total = listing.rows.length;
  const pages = Math.max(1, Math.ceil(total / ROWS_PER_PAGE));
  const page = (listing.page = clamp(Math.trunc(wanted) || 1, 1, pages));
  const start = (page - 1) * ROWS_PER_PAGE;
  const shown = listing.rows.slice(start, start + ROWS_PER_PAGE);
  byId("rows").replaceChildren(...shown.map(rowElement));
  const hidden = total < rows.length ? ` (${number(rows.length - total)} filtered out)` : "";
  const range = total ? `Rows ${number(start + 1)} to ${number(start + shown.length)} of ${number(total)}` : "No rows";
  const ignored = Number.isNaN(leastSuspicion()) ? ". The least suspicion is ignored: give a number from 0 to 1." : "";
  fill(byId("range"), range + hidden + ignored);
  Object.assign(byId("page"), { value: page, max: pages });
  fill(byId("pages"), `of ${number(pages)}`);
  byId("pager").hidden = pages === 1;
  enable(byId("previous"), page > 1);
  enable(byId("next"), page < pages);
}

function filterBy(values) {
  if (values) setFilters(values);
  else applyFilters();
  showPage(1);
  remember();
}

function turnTo(page) {
  const before = listing.page;
  showPage(page);
  if (listing.page === before) return;
  byId("rows").firstChild.focus({ preventScroll: true });
  byId("range").scrollIntoView();
  remember();
}

// The reader's place. It is kept in the history's state and not in the address, which browsers sync and share.

function placeNow() {
  const filters = Object.fromEntries(FILTERS.map((id) => [id, byId(id).value]));
  const open = !byId("reader").hidden;
  const item = open && [reading.item.input.source, reading.item.id];
  return { filters, display, page: listing.page, scroll: scrollY, row: (open ? reading.row : listing.focused)?.key, item };
}

function remember() {
  try {
    history.replaceState(placeNow(), "");
  } catch {
    setTimeout(remember, 2000); // Browsers refuse many changes in a short time, as when a key is held.
  }
}

function showScreen(id) {
  for (const screen of document.querySelectorAll("main")) screen.hidden = screen.id !== id;
}

/** At the input that was filtered for. */
function firstItem(row, atEnd) {
  if (atEnd) return itemsOf(row.group.at(-1)).at(-1);
  return itemsOf(row.group.find((input) => listing.matches(input, row)) ?? row.group[0])[0];
}

function openRow(row) {
  listing.focused = row;
  remember();
  history.pushState(null, "");
  showReader(row, firstItem(row));
}

function showReader(row, item) {
  showScreen("reader");
  reading.row = null; // The filters may have changed, and with them its neighbours.
  read(row, item);
  scrollTo(0, 0);
  byId("study").focus();
}

/** On a reload, Back or Forward. Coming from a study, the list shows the last row that was read. */
function goTo(place) {
  const last = !byId("reader").hidden && reading.row;
  const row = last || rows.find((each) => each.key === place?.row);
  if (!last) Object.assign(display, place?.display);
  setFilters(place?.filters ?? {});
  listing.page = place?.page ?? 1;
  if (row && place?.item) {
    const [source, id] = place.item;
    const items = row.group.flatMap(itemsOf);
    const item = items.find((each) => id && each.id === id) ?? items.find((each) => each.input.source === source);
    return showReader(row, item);
  }
  showScreen("list");
  const index = last ? listing.rows.findIndex((each) => each.place >= row.place) : -1;
  listing.focused = listing.rows[index] ?? row;
  showPage(index < 0 ? listing.page : 1 + Math.floor(index / ROWS_PER_PAGE));
  scrollTo(0, place?.scroll ?? 0);
  [...byId("rows").children].find((each) => each.row === listing.focused)?.focus({ preventScroll: !last });
  remember();
}

Object.assign(leave, {
  remember,
  toList: () => history.back(),
  neighbour: (step) =>
    listing.rows[step > 0 ? "find" : "findLast"]((row) => Math.sign(row.place - reading.row.place) === step),
  toStudy(step, { atEnd } = {}) {
    const row = leave.neighbour(step);
    if (row) read(row, firstItem(row, atEnd));
  },
  toOriginal(source) {
    const row = rows.find(({ group }) => group.some((input) => input.source === source));
    if (row) read(row, itemsOf(row.group.find((input) => input.source === source))[0]);
  },
});

// The head of the page

function describeRun() {
  const title = `${capital(terms.images)} worklist`;
  document.title = `${run.complete ? "" : "Incomplete: "}${title}`;
  fill(document.querySelector("h1"), title);
  const { name, hash } = run.bundle;
  const version = run.radedge && `radedge ${run.radedge}`;
  fill(byId("provenance"), joined(`Model ${name} (${hash.slice(0, 12)}) ran ${run.ran}`, `${run.engine} on ${run.device}`, version));
  const positive = run.gravity.filter(([, level]) => level === GRAVE).map(([label]) => label).join(" or ");
  const meaning = positive ? terms.suspicion.split("{}").join(positive) : "the detection score: this model does not classify.";
  fill(byId("suspicion"), `${meaning} ${run.probabilities}`);

  const strided = inputs.filter((input) => input.stride).length;
  const banners = [
    ["grave", !run.complete && "This run is incomplete: it was cut short or is still going. Inputs that it has not found yet are not listed."],
    ["grave", !["passed", "reference"].includes(run.gate) && `The model ran ${run.ran}. Its results may differ.`],
    ["warning", run.any_image && "Nothing was declined (--any-image), so images that the model cannot judge have verdicts too."],
    ["warning", run.as_published && "Images were prepared as the model's authors did (--as-published), with none of radedge's safeguards."],
    ["warning", run.notice?.replace(/\s+/g, " ")],
    ["warning", strided && `Not every slice was searched in ${counted(strided, "volume")} (--stride). A lesion on few slices can be missed.`],
  ];
  const shown = () => banners.map(([tone, text]) => text && element("p", `banner ${tone}`, text));
  fill(byId("banners"), shown());
  byId("keys").before(element("div", "reminders", shown()));
}

function offerFilters() {
  const option = (value, text) => Object.assign(element("option", "", text), { value });
  const group = (label, options) => Object.assign(element("optgroup", "", options), { label });
  for (const [status, { name, tone }] of [["", { name: inputs.length === 1 ? "input" : "inputs" }], ...STATUSES]) {
    const count = inputs.filter((input) => !status || input.status === status).length;
    const tile = button(tone, () => filterBy({ show: status }), element("b", "", number(count)), " ", name);
    if (count || !tone) byId("counts").append(Object.assign(tile, { value: status }));
  }
  const judged = [...rows.filter((row) => isDone(row.group[0])), ...inputs.filter((input) => isDone(input) && input.title)];
  const verdicts = [...new Set(judged.map(({ verdict }) => verdict))];
  byId("show").append(
    group("Verdict", verdicts.map((verdict) => option(`verdict ${verdict}`, verdict))),
    group("Status", [...STATUSES].map(([status, { name }]) => option(status, name))),
  );
  const views = [...new Set(inputs.map(viewOf))].filter(Boolean).sort();
  byId("view").append(...views.map((view) => option(view, view)));
  byId("view").parentElement.hidden = !views.length;

  byId("filters").oninput = () => filterBy();
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => filterBy({});
  byId("previous").onclick = () => turnTo(listing.page - 1);
  byId("next").onclick = () => turnTo(listing.page + 1);
  byId("page").onchange = () => turnTo(Number(byId("page").value));
  byId("rows").onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
}

function showKeeping() {
  const unsaved = keeping.unsaved && marks.size > 0;
  const text = marks.size ? `${counted(marks.size, "mark")}${unsaved ? ", not yet saved to a file" : ", saved"}` : "No marks yet";
  for (const each of document.querySelectorAll(".tally")) fill(each, text);
  for (const each of document.querySelectorAll(".save")) {
    each.classList.toggle("due", unsaved);
    enable(each, marks.size > 0);
  }
  const orphans = counted(keeping.orphans.size, "earlier mark");
  byId("orphans").hidden = !keeping.orphans.size;
  fill(byId("orphans").firstElementChild, `Not shown: ${orphans} on results that have since changed or been replaced.`);
  if (!byId("reader").hidden) showMarks();
  else for (const each of byId("rows").children) each.lastChild.replaceWith(reviewCell(each.row));
}

function offerMarks() {
  for (const each of document.querySelectorAll(".save")) each.onclick = () => marks.size && saveMarks();
  byId("save-orphans").onclick = saveOrphans;
  byId("discard-orphans").onclick = () => confirm("Discard the earlier marks for good?") && discardOrphans();
  byId("load").onclick = () => byId("file").click();
  byId("file").onchange = async () => {
    const [file] = byId("file").files;
    if (file) fill(byId("message"), await loadMarks(file)).hidden = false;
    byId("file").value = "";
  };
  keeping.onChange = showKeeping;
  readMarks();
  showKeeping();
}

describeRun();
offerFilters();
offerMarks();
setUpReader();
byId("loading").remove();
history.scrollRestoration = "manual";
goTo(history.state);
addEventListener("popstate", (event) => goTo(event.state));
addEventListener("scrollend", remember);
