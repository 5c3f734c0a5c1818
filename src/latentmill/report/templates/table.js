// The table of all episodes. Only the rows in view exist, so its size hardly matters.
const ROW_PIXELS = 28;
const VISIBLE_ROWS = 10;
const MAX_PIXELS = 5e6; // browsers limit an element's height

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function shellQuoted(text) {
  return /^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

async function unpacked(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function setUpTable(section) {
  const columns = await unpacked(section.querySelector("script").textContent);
  const ids = columns[0].values;
  const [search, view, choice] = ["input", ".window", ".choice"].map((name) => section.querySelector(name));
  const collator = new Intl.Collator("en", { numeric: true });
  const texts = ids.map((_, row) => columns.map(({ values }) => (/string|boolean/.test(typeof values[row]) ? values[row] : "")).join("\n").toLowerCase());
  let sorted = [...ids.keys()];
  let found = sorted;
  let chosen = null;

  // The rows are kept and only filled anew, so that scrolling does not lose a click or the focus.
  const lines = Array.from({ length: VISIBLE_ROWS }, () => {
    const line = element("tr", element("td", element("button")), ...columns.slice(1).map(() => element("td")));
    line.addEventListener("click", () => choose(line.row));
    return line;
  });

  function draw() {
    const share = Math.min(1, Math.max(0, view.scrollTop / (view.scrollHeight - view.clientHeight) || 0));
    const first = Math.round(share * Math.max(0, found.length - VISIBLE_ROWS));
    lines.forEach((line, place) => {
      const row = (line.row = found[first + place]);
      line.hidden = row === undefined;
      line.classList.toggle("chosen", row === chosen);
      line.classList.toggle("playable", players.has(ids[row]));
      columns.forEach(({ values }, index) => {
        const cell = line.cells[index];
        cell.title = (cell.firstElementChild ?? cell).textContent = values[row] ?? "";
      });
    });
  }

  // An episode whose id is the search text comes first, since many others may contain it.
  function filter() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const exact = ids.indexOf(search.value.trim());
    found = sorted.filter((row) => row !== exact && words.every((word) => texts[row].includes(word)));
    if (exact >= 0) found.unshift(exact);
    section.querySelector("output").textContent = `${found.length.toLocaleString("en")} of ${ids.length.toLocaleString("en")}`;
    section.querySelector(".extent").style.height = `${Math.min((found.length + 1) * ROW_PIXELS, MAX_PIXELS)}px`;
    view.scrollTop = 0;
    draw();
  }

  // Numbers start with the highest, and text with the first. Empty cells always come last.
  function sortBy({ values, header, isNumeric }) {
    const isDescending = header.ariaSort ? header.ariaSort === "ascending" : isNumeric;
    for (const column of columns) column.header.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    const compare = isNumeric ? (a, b) => a - b : collator.compare;
    const rows = [...ids.keys()];
    const filled = rows.filter((row) => values[row] !== null);
    filled.sort((a, b) => (isDescending ? -1 : 1) * compare(values[a], values[b]));
    sorted = filled.concat(rows.filter((row) => values[row] === null));
    filter();
  }

  function choose(row) {
    chosen = row;
    draw();
    for (const [id, player] of players) player.classList.toggle("chosen", id === ids[row]);
    choice.hidden = players.has(ids[row]);
    if (choice.hidden) return players.get(ids[row]).scrollIntoView();
    const filled = columns.filter(({ values }) => values[row] !== null);
    const facts = filled.flatMap(({ name, values }) => [element("dt", name), element("dd", values[row])]);
    choice.querySelector("dl").replaceChildren(...facts);
    choice.querySelector("pre").textContent = `${section.dataset.command} --episodes ${shellQuoted(ids[row])} --out episode.html`;
    choice.scrollIntoView({ block: "nearest" });
  }

  for (const column of columns) {
    const { name, values } = column;
    column.isNumeric = values.every((value) => value === null || typeof value === "number");
    column.header = element("th", element("button", name));
    column.header.addEventListener("click", () => sortBy(column));
    const characters = values.reduce((most, value) => Math.max(most, String(value ?? "").length), name.length + 2);
    // On a phone, the id leaves room for the score beside it.
    column.header.style.width = `${Math.min(Math.max(8 * characters, 60) + 24, 340, innerWidth / 2)}px`;
  }
  section.querySelector("thead tr").append(...columns.map(({ header }) => header));
  section.querySelector("tbody").append(...lines);
  search.addEventListener("input", filter);
  view.addEventListener("scroll", draw);
  if (columns[1]?.name === "outlier") sortBy(columns[1]);
  else filter();
}

setUpTable(document.querySelector("#episodes"));
