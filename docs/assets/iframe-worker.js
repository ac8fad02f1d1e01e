// Search runs in a web worker, which a page opened from disk may not start. There it runs in a
// hidden frame. Without a script of this name, Zensical would fetch one from the internet.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = document.createElement("iframe");
      this.frame.hidden = true;
      document.body.append(this.frame);
      const inside = this.frame.contentWindow;
      inside.postMessage = (data) => this.onmessage?.({ data: structuredClone(data) });
      const script = inside.document.createElement("script");
      script.src = new URL(url, location.href);
      this.started = new Promise((resolve) => (script.onload = () => resolve(inside)));
      inside.document.head.append(script);
    }

    postMessage(data) {
      this.started.then((inside) => inside.onmessage({ data: inside.structuredClone(data) }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
