// Shows the duration and token usage of each step of a run.
import { createElement } from "./dom.js";
import { formatDuration, formatNumber, getMessage } from "./words.js";

export class Timeline {
  tokens = 0;
  #spans = [];
  #startTimes = new Map();
  #table = createElement("table");
  node = createElement("details", { class: "timeline", ontoggle: () => this.#render() }, createElement("summary", {}, getMessage("timeline")), this.#table);

  get seconds() {
    return this.endTime - this.startTime;
  }

  handleEvent(event) {
    this.startTime ??= event.at;
    if (this.hasEnded) return;
    this.endTime = event.at;
    const addSpan = (kind, label, seconds, tokens) => {
      this.#spans.push({ kind, label, seconds, tokens, start: event.at - seconds, worker: event.worker });
      this.#render();
    };
    if (event.type === "model_call") {
      this.tokens += event.input_tokens + event.output_tokens;
      addSpan("model", getMessage("modelCall"), event.seconds, `${formatNumber(event.input_tokens)} → ${formatNumber(event.output_tokens)}`);
    } else if (event.type === "tool_result" && event.seconds) addSpan(this.#startTimes.has("ending") ? "ending" : event.outcome, event.tool, event.seconds);
    else if (event.type === "request") this.#startTimes.set(event.id, event.at);
    else if (event.type === "decision") addSpan("person", getMessage("waiting"), event.at - this.#startTimes.get(event.id));
    else if (event.type === "deregister") this.#startTimes.set("ending", event.at);
    else if (event.type === "cleanup") {
      this.hasEnded = true;
      addSpan("ending", getMessage("finishing"), event.at - this.#startTimes.get("ending"));
    }
  }

  #render() {
    if (!this.node.open) return;
    const toPercentage = (seconds) => `${Math.min(100, Math.max(0, (100 * seconds) / (this.seconds || 1)))}%`;
    const rows = this.#spans.map(({ kind, label, seconds, tokens, start, worker }) => {
      const bar = createElement("i", { class: kind });
      Object.assign(bar.style, { left: toPercentage(start - this.startTime), width: toPercentage(seconds) });
      const name = createElement("th", { scope: "row" }, worker ? `${worker.replace(/^[^.]*\./, "")} · ${label}` : label);
      return createElement("tr", {}, name, createElement("td", { class: "track" }, createElement("div", {}, bar)), createElement("td", {}, tokens), createElement("td", {}, formatDuration(seconds)));
    });
    this.#table.replaceChildren(createElement("tbody", {}, rows));
  }
}
