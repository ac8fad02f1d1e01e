// A report's explorer. The controls hold its whole state, and each change redraws in place.
const dataIn = (element) => JSON.parse(element.querySelector("script").textContent);
const signed = (number) => number.toFixed(2).replace(/^-(?=0\.00)/, "").replace("-", "−");
// A tiny output keeps a digit, since its sign is the answer.
const outputInWords = (number) => (number && Math.abs(number) < 0.005 ? number.toPrecision(1).replace("-", "−") : signed(number));
const TEMPLATE = dataIn(document.getElementById("plot-style"));
const BLUE = "8, 81, 156", RED = "178, 24, 43";
const shade = (share) => `rgba(${share < 0 ? RED : BLUE}, ${Math.min(1, Math.abs(share))})`;
// plotly reads a label as HTML, and a language model's tokens must stay text.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("$", "&#36;");

function follow(root, update) {
  root.addEventListener("change", update);
  addEventListener("pageshow", () => setTimeout(update)); // Back restores the controls silently
  update();
}

function answerInWords(all, context, number) {
  const pair = all.pairs[number], [first, second] = pair.name;
  const winner = (sign) => (sign > 0 ? first : sign < 0 ? second : "neither");
  const { output } = context.queries[number];
  const parts = [`In this one episode the model outputs ${outputInWords(output)}, and so picks ${winner(output)}.`];
  if (all.removes_bias) {
    const reverse = context.queries[all.pairs.findIndex(({ name }) => name === second + first)].output;
    const unbiased = (output - reverse) / 2;
    parts.push(`For ${second}${first} it outputs ${outputInWords(reverse)}. With their mean taken away as bias, as in the`,
      `rest of this page, its output is ${outputInWords(unbiased)}, which picks ${winner(unbiased)}.`);
  }
  parts.push(pair.answer ? `The right answer is ${winner(pair.answer)}.` : "The task does not say which is right.");
  if (pair.accuracy) parts.push(`Over ${all.evaluated.toLocaleString("en")} contexts it gets ${pair.accuracy} of ${pair.name} right.`);
  return parts.join(" ");
}

function drawThumbnail(canvas, pattern, limit) {
  canvas.width = canvas.height = pattern.length;
  const pen = canvas.getContext("2d");
  pattern.forEach((row, y) => row.forEach((value, x) => {
    if (!value) return;
    pen.fillStyle = shade(value / limit);
    pen.fillRect(x, y, 1, 1);
  }));
}

function drawTokens(strip, names, attention, limit) {
  strip.replaceChildren(...names.map((name, place) => {
    const token = document.createElement("span"), share = attention[place] / limit;
    token.className = place === names.length - 1 ? "token query" : "token";
    token.textContent = name;
    token.title = `Attention ${signed(attention[place])}`;
    token.style.background = shade(share);
    token.style.color = Math.abs(share) > 0.55 ? "white" : "";
    return token;
  }));
}

function attentionFigure(names, pattern, limit) {
  const labels = names.map(asText), side = 10 * names.length;
  // Margins that plotly had to find would cost it a second drawing at each change.
  const margin = 40 + 6 * Math.max(...names.map((name) => name.length));
  const axis = (title) => ({
    title: { text: title }, automargin: false,
    tickvals: [...labels.keys()], ticktext: labels,
  });
  const heatmap = {
    type: "heatmap", z: pattern, zmin: -limit, zmax: limit, showscale: false,
    colorscale: [[0, `rgb(${RED})`], [0.5, "#f7f7f7"], [1, `rgb(${BLUE})`]],
    text: labels.map((from) => labels.map((to) => `${from} looks at ${to}`)),
    hovertemplate: "%{text}: %{z:.2f}<extra></extra>",
  };
  const layout = {
    template: TEMPLATE, height: margin + Math.max(400, side), margin: { l: margin, r: 8, t: 8, b: margin },
    xaxis: { ...axis("Token attended to"), tickangle: -90 },
    yaxis: { ...axis("Attending token"), autorange: "reversed" },
  };
  return { data: [heatmap], layout, least: margin + side };
}

const patternsOf = (context, query) => context.rows.map((rows, head) =>
  rows.concat(query.rows[head]).map((row) => row.map((percent) => percent / 100)));

// circuitsvis never frees a view, so each is mounted once, when it is first opened.
function startView(root) {
  const all = dataIn(root.closest(".explorer").querySelector(".episodes")), place = root.querySelector("div");
  root.addEventListener("toggle", () => {
    const [context] = all.contexts, query = context.queries[Math.max(0, all.pairs.findIndex(({ name }) => name === "BC"))];
    const attention = patternsOf(context, query), limit = attention.flat(2).reduce((most, each) => Math.max(most, Math.abs(each)), 1);
    CircuitsVis.render(place.id, CircuitsVis.AttentionHeads, {
      attention, tokens: query.tokens, attentionHeadNames: all.heads.map(({ name }) => name), minValue: -limit, maxValue: limit,
      maskUpperTri: attention.every((rows) => rows.every((row, at) => !row.slice(at + 1).some(Boolean))),
    });
  }, { once: true });
}

// The models are compared on one question, so it is carried to the tab that opens.
function carryQuestion({ detail: [from, to] }) {
  const [olds, news] = [from, to].map((panel) => panel.querySelectorAll(".episodes select"));
  olds.forEach((old, number) => {
    const same = [...news[number]?.options ?? []].find(({ text }) => text.split(" ")[0] === old.value.split(" ")[0]);
    if (!same || same.selected) return;
    same.selected = true;
    same.dispatchEvent(new Event("change", { bubbles: true }));
  });
}

function startEpisodes(root) {
  const all = dataIn(root), [queries, contexts] = root.querySelectorAll("select");
  const radios = [...root.querySelectorAll("[type=radio]")], thumbnails = root.querySelectorAll(".heads canvas");
  follow(root, () => {
    const context = all.contexts[contexts.selectedIndex], query = context.queries[queries.selectedIndex];
    const names = query.tokens.map((name) => name.replaceAll("\n", "↵"));
    const patterns = patternsOf(context, query);
    // Linear attention has no upper bound.
    const limits = patterns.map((rows) => Math.max(1, ...rows.map((row) => Math.max(...row.map(Math.abs)))));
    const head = radios.findIndex((radio) => radio.checked);
    root.querySelector(".words").textContent = Object.entries(context.words).map((entry) => entry.join(" = ")).join(", ");
    root.querySelector(".answer").textContent = answerInWords(all, context, queries.selectedIndex);
    root.querySelector(".chosen").textContent = all.heads[head].name;
    thumbnails.forEach((canvas, each) => drawThumbnail(canvas, patterns[each], limits[each]));
    drawTokens(root.querySelector(".tokens"), names, patterns[head].at(-1), limits[head]);
    show(root.querySelector(".plot"), attentionFigure(names, patterns[head], limits[head]));
  });
}

function startSwitches(root) {
  const { switches, colours } = dataIn(root), boxes = [...root.querySelectorAll("input")];
  const dot = (first, second) => first.reduce((sum, value, n) => sum + value * second[n], 0);
  follow(root, (event) => {
    if (event && !switches.add_up) boxes.forEach((box) => (box.checked ||= box !== event.target));
    const counted = [1, ...boxes.map((box) => (box.checked ? 0 : 1))]; // the margin, and each head's change to it
    const { pairs } = switches, x = pairs.map((pair) => pair.name);
    const halves = pairs.map((pair) => Math.sqrt(Math.max(0, dot(counted, pair.spread.map((row) => dot(counted, row))))));
    const bars = {
      type: "bar", x, y: pairs.map((pair) => dot(counted, pair.means)), showlegend: false,
      error_y: { array: halves, thickness: 1.2, width: 2, color: "#222" },
      marker: { color: pairs.map((pair) => colours[pair.group]) },
      customdata: halves, hovertemplate: "%{x}: %{y:.3f} ± %{customdata:.3f}<extra></extra>",
    };
    const intact = {
      x, y: pairs.map((pair) => pair.means[0]), mode: "markers", name: "all heads on",
      marker: { symbol: "circle-open", size: 7, color: "#222" }, hovertemplate: "%{x}: %{y:.3f}",
    };
    const layout = {
      template: TEMPLATE, height: 300, margin: { l: 40, r: 8, t: 8, b: 30 },
      xaxis: { type: "category", dtick: 1, tickangle: -90, title: { text: "Query pair, by symbolic distance" } },
      yaxis: { title: { text: "Margin" }, zeroline: true, zerolinecolor: "#999" },
    };
    show(root.querySelector(".plot"), { data: [bars, intact], layout, least: 60 + 12 * x.length });
  });
}

document.querySelectorAll(".episodes").forEach(startEpisodes);
document.querySelectorAll(".switches").forEach(startSwitches);
document.querySelectorAll(".view").forEach(startView);
addEventListener("tabchange", carryQuestion);
