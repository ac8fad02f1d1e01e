// Zensical ranks "training" as high as "train". This puts the API's entry for an exact name first.
(() => {
  const [INDEX, QUERY, RESULT] = [0, 2, 3]; // the kinds of message to and from its search worker

  function entriesNamed(input, sections) {
    const name = input.trim().replace(/^(tic|ticircuits)\./, "").replace(/\(\)?$/, "");
    const isMember = ({ location }) => /[A-Z]\w*\.\w+$/.test(location);
    return sections
      .map(({ location }, id) => ({ location, id }))
      .filter(({ location }) => location.includes("#ticircuits.") && location.endsWith(`.${name}`))
      .sort((a, b) => isMember(a) - isMember(b) || a.location.length - b.location.length)
      .map(({ id }) => id);
  }

  function reorder(result, query, sections) {
    const named = entriesNamed(query.input, sections);
    const found = (id) => result.items.find((item) => item.id === id) ?? { id, matches: [] };
    const first = query.page ? [] : named.map(found); // results come ten at a time
    result.items = [...first, ...result.items.filter(({ id }) => !named.includes(id))];
  }

  window.Worker = class extends Worker {
    queries = [];

    postMessage(message) {
      if (message.type === INDEX) {
        const show = this.onmessage;
        this.onmessage = (event) => {
          const { type, data } = event.data;
          if (type === RESULT) reorder(data, this.queries.shift(), message.data.items);
          show(event);
        };
      }
      if (message.type === QUERY) this.queries.push(message.data);
      super.postMessage(message);
    }
  };
})();
