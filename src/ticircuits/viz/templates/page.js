// Draws each plot at the width of its place, and runs a page's tabs and its printing.
const NARROW = 430, LEGEND = 150; // pixels
const figures = new WeakMap(), drawnAt = new WeakMap();
const isPrinting = () => document.body.classList.contains("printing");
// On a touch screen a swipe over a plot has to scroll the page.
const TOUCH = matchMedia("(any-pointer: coarse)").matches ? { dragmode: false } : {};

// Points' names are placed for a wider plot than a phone's. Touching a point still names it.
function hideOverprinted(place) {
  const taken = [];
  for (const name of place.querySelectorAll(".annotation:has(.annotation-arrow-g)")) {
    const box = name.querySelector("text").getBoundingClientRect();
    const covers = (other) => box.left < other.right && other.left < box.right && box.top + 2 < other.bottom && other.top + 2 < box.bottom;
    if (taken.some(covers)) name.style.display = "none";
    else taken.push(box);
  }
}

// `least` is the width at which every name on the x axis shows. A narrower place scrolls,
// or on paper shrinks the plot.
function draw(place) {
  const room = place.parentElement.clientWidth;
  if (!room || !figures.has(place) || drawnAt.get(place) === room) return;
  drawnAt.set(place, room);
  const { data, layout, least } = structuredClone(figures.get(place));
  const isDiagram = "width" in layout;
  layout.width ??= Math.max(room, least);
  place.style.zoom = "";
  const hasLegend = layout.showlegend !== false && data.some((trace) => trace.name && trace.showlegend !== false);
  if (hasLegend && room < Math.max(NARROW, least + LEGEND)) {
    layout.legend = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", font: { size: 10 } };
    layout.height += 40;
  }
  Plotly.react(place, data, { ...layout, ...TOUCH }, { displayModeBar: false }).then(() => hideOverprinted(place));
  place.parentElement.nextElementSibling.hidden = isPrinting() || layout.width <= room;
  if (isPrinting()) place.style.zoom = Math.min(1, room / layout.width);
  else if (isDiagram) place.parentElement.scrollLeft = (layout.width - room) / 2;
}

function show(place, figure) {
  figures.set(place, figure);
  drawnAt.delete(place);
  draw(place);
}

// A hidden tab has no width, so this also draws its plots when it is first opened.
const places = [...document.querySelectorAll(".plot")];
const resized = new ResizeObserver(() => requestAnimationFrame(() => places.forEach(draw)));
for (const place of places) {
  if (place.dataset.figure) figures.set(place, JSON.parse(place.dataset.figure));
  resized.observe(place.parentElement);
}

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));
const tabBar = document.querySelector("[role=tablist]");
const partsOf = (panel) => [...panel.querySelectorAll("h2, h3")];

// Opens the tab at the part that is being read, if it has one of that name, and else at its top.
function switchTo(tab) {
  const from = document.querySelector("[role=tabpanel]:not([hidden])"), to = panelOf(tab);
  if (from === to) return;
  const top = (part) => part.getBoundingClientRect().top, isStuck = top(tabBar) <= 0;
  const read = partsOf(from).findLast((part) => top(part) < innerHeight / 2), was = read && top(read);
  openTab(tab);
  dispatchEvent(new CustomEvent("tabchange", { detail: [from, to] }));
  const twin = partsOf(to).find((part) => part.textContent === read?.textContent);
  // After the plots above it have taken their heights.
  if (isStuck) requestAnimationFrame(() => (twin ? scrollBy(0, top(twin) - was) : to.scrollIntoView()));
}

function openTab(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
  history.replaceState({ tab: tabs.indexOf(chosen) }, ""); // for the Back button
  places.forEach(draw);
}
tabs.forEach((tab, number) => {
  tab.addEventListener("click", () => switchTo(tab));
  tab.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: number - 1, ArrowRight: number + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    tabs.at(next % tabs.length).focus();
    switchTo(document.activeElement);
  });
});
// So that what takes the keyboard's focus is not scrolled under the bar.
if (tabBar) new ResizeObserver(() => document.body.style.setProperty("--bar", `${tabBar.offsetHeight + 12}px`)).observe(tabBar);
if (tabs.length) openTab(tabs[history.state?.tab] ?? tabs[0]);
places.forEach(draw);

// Plots cannot be drawn while a page prints, so it takes the paper's width beforehand.
let closed = [];
addEventListener("beforeprint", () => {
  closed = [...closed, ...document.querySelectorAll("details:not([open], .view)")];
  closed.forEach((details) => (details.open = true));
  document.body.classList.add("printing");
  places.forEach(draw);
});
addEventListener("afterprint", () => {
  closed.splice(0).forEach((details) => (details.open = false));
  document.body.classList.remove("printing");
});
