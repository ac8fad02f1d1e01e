// Draws the plots that fit their place, and runs a report's tabs and explorers.
const CONFIG = { displayModeBar: false, responsive: true };
const NARROW = 430; // pixels: below this, a legend moves under its plot
const dataIn = (element) => JSON.parse(element.querySelector("script").textContent);

function drawPlots(root) {
  for (const place of root.querySelectorAll(".plot[data-figure]")) {
    if (!place.offsetWidth) continue;
    const { data, layout } = JSON.parse(place.dataset.figure);
    if (place.offsetWidth < NARROW && layout.showlegend !== false) {
      layout.legend = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", font: { size: 10 } };
      layout.height += 40;
    }
    place.style.height = `${layout.height}px`;
    delete place.dataset.figure;
    Plotly.newPlot(place, data, layout, CONFIG);
  }
}

function startEpisodes(root) {
  const all = dataIn(root), choice = root.querySelector("select");
  const show = () => {
    const query = all.queries[choice.selectedIndex], last = query.tokens.length - 1;
    root.querySelector(".tokens").replaceChildren(...query.tokens.map((name, place) => {
      const token = document.createElement("span");
      token.className = `token ${place === last ? "query" : /^[+-]1$/.test(name) ? "label" : ""}`;
      token.textContent = name.replace("\n", "↵");
      return token;
    }));
    const [first, second] = query.pair, winner = (sign) => (sign > 0 ? first : second);
    const truth = query.answer ? `The right answer is ${winner(query.answer)}.` : "The task does not say which is right.";
    const says = query.output ? `picks ${winner(query.output)}` : "picks neither";
    root.querySelector(".answer").textContent = `The model outputs ${query.output.toFixed(2)}, and so ${says}. ${truth}`;
    // A new element each time, since circuitsvis mounts itself once on each.
    const view = document.createElement("div");
    view.id = `view-${Math.random().toString(36).slice(2)}`;
    root.querySelector(".attention").replaceChildren(view);
    CircuitsVis.render(view.id, CircuitsVis.AttentionHeads, {
      attention: all.context.map((rows, head) => rows.concat(query.rows[head])),
      attentionHeadNames: all.heads,
      tokens: query.tokens,
      maskUpperTri: all.causal,
      minValue: -all.limit,
      maxValue: all.limit,
    });
  };
  choice.addEventListener("change", show);
  show();
}

function startSwitches(root) {
  const { switches, colours } = dataIn(root), boxes = [...root.querySelectorAll("input")];
  const show = (event) => {
    if (event && !switches.add_up) boxes.forEach((box) => (box.checked ||= box !== event.target));
    const off = switches.changes.filter((_, head) => !boxes[head].checked);
    const margins = switches.margins.map((margin, pair) => off.reduce((sum, change) => sum + change[pair], margin));
    const intact = { symbol: "line-ew-open", size: 12, color: "#222" };
    Plotly.react(root.querySelector(".plot"), [
      { type: "bar", x: switches.pairs, y: margins, marker: { color: switches.groups.map((group) => colours[group]) }, showlegend: false },
      { x: switches.pairs, y: switches.margins, mode: "markers", marker: intact, name: "all heads on", showlegend: true },
    ], {
      height: 280,
      margin: { l: 50, r: 10, t: 10, b: 40 },
      legend: { x: 0, y: 1, yanchor: "bottom" },
      font: { family: "Helvetica, Arial, sans-serif" },
      xaxis: { type: "category", tickangle: -90 },
      yaxis: { title: { text: "Margin" } },
    }, CONFIG);
  };
  boxes.forEach((box) => box.addEventListener("change", show));
  show();
}

const tabs = [...document.querySelectorAll(".tabs button")];
function openTab(chosen) {
  for (const tab of tabs) {
    const section = document.getElementById(tab.getAttribute("aria-controls"));
    tab.setAttribute("aria-selected", tab === chosen);
    section.hidden = tab !== chosen;
    if (section.hidden) continue;
    drawPlots(section);
    section.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.Plots.resize(plot));
    if (section.dataset.started) continue;
    section.dataset.started = "yes";
    section.querySelectorAll(".episodes").forEach(startEpisodes);
    section.querySelectorAll(".switches").forEach(startSwitches);
  }
}
tabs.forEach((tab) => tab.addEventListener("click", () => openTab(tab)));
if (tabs.length) openTab(tabs[0]);
drawPlots(document);

// Print shows every tab, so the plots of those never opened are drawn first.
addEventListener("beforeprint", () => {
  document.querySelectorAll("section").forEach((section) => (section.hidden = false));
  drawPlots(document);
});
addEventListener("afterprint", () => tabs.length && openTab(tabs.find((tab) => tab.ariaSelected === "true")));
