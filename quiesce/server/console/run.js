// The view of one run. It is built only from the run's events, so a page reload renders the same content.
import { FINAL_STATUSES } from "./api.js";
import { toText, formatArguments, truncate, createElement } from "./dom.js";
import { FinalizationCard } from "./ending.js";
import { Markdown } from "./markdown.js";
import { RequestCard } from "./request.js";
import { Timeline } from "./timeline.js";
import { formatDuration, formatNumber, getMessage, translateText } from "./words.js";

const MAX_DISPLAY_CHARS = 20_000; // for the arguments or the result of a call

const createStatusChip = (status, messageKey = status) => createElement("span", { class: `chip ${status}` }, getMessage(messageKey));
const createTextBlock = (name, text) => [createElement("h4", {}, getMessage(name)), createElement("pre", { tabindex: 0 }, truncate(text, MAX_DISPLAY_CHARS))];

export class RunView {
  status = "pending";
  #content = createElement("div", { class: "flow" });
  #statusLine = createElement("p", { class: "state" });
  #timeline = new Timeline();
  #calls = new Map();
  #workers = new Map();
  #requests = new Map();
  #plans = new Map();
  #streamingReply;
  #lastStreamedReply;
  #lastCompletedReply; // undefined if that reply had no text
  #reasoningNode;
  #progressNode;
  #finalizationCard;
  node = createElement("article", { class: "run" }, this.#content, createElement("footer", {}, this.#statusLine, this.#timeline.node));

  constructor(id) {
    this.id = id;
    this.#renderStatus();
  }

  get isOpen() {
    return !FINAL_STATUSES.includes(this.status);
  }

  get openCardNode() {
    return [...this.#requests.values()].find((item) => item.isOpen)?.node;
  }

  handleEvent(event) {
    this.#timeline.handleEvent(event);
    this.#eventHandlers[event.type]?.(event);
    if (event.type !== "text" && event.type !== "reasoning") {
      this.#finalizationCard?.handleEvent(event);
      this.#renderStatus();
    }
  }

  // Also called when Stop is clicked, before the server confirms the cancellation.
  showStopping() {
    this.#finalizationCard ??= new FinalizationCard(this.#calls);
    this.#content.append(this.#finalizationCard.node);
  }

  hideStopping() {
    if (this.#finalizationCard && !this.#finalizationCard.deregisterEvent) this.#finalizationCard = this.#finalizationCard.node.remove();
  }

  #appendNode(event, node) {
    const container = this.#workers.get(event.worker)?.content ?? this.#content;
    container.insertBefore(node, container === this.#content && this.#finalizationCard?.node.isConnected ? this.#finalizationCard.node : null);
    return node;
  }

  #renderStatus() {
    const { tokens, seconds } = this.#timeline;
    const isCompleting = this.status === "stopping" && this.#finalizationCard?.deregisterEvent?.ending === "completed";
    const metrics = [tokens > 0 && getMessage("tokens", formatNumber(tokens)), !this.isOpen && formatDuration(seconds)].filter(Boolean);
    this.#statusLine.replaceChildren(createStatusChip(this.status, isCompleting ? "finishing" : this.status), metrics.join(" · "));
    this.#timeline.node.hidden = !tokens;
  }

  #eventHandlers = {
    message: (event) => this.#appendNode(event, createElement("p", { class: "said" }, event.text)),

    status: (event) => {
      if (!this.isOpen) return;
      this.status = event.status;
      if (event.reason && event.reason !== "It was cancelled.") {
        this.#appendNode(event, createElement("p", { class: event.status === "failed" ? "note error" : "note" }, translateText(event.reason)));
      }
    },

    text: (event) => {
      if (!this.#streamingReply) this.#appendNode(event, (this.#lastStreamedReply = this.#streamingReply = new Markdown()).node);
      this.#streamingReply.appendText(event.text);
    },

    reasoning: (event) => {
      if (!this.#reasoningNode) {
        this.#appendNode(event, createElement("details", { class: "thought" }, createElement("summary", {}, getMessage("reasoning")), (this.#reasoningNode = createElement("p"))));
      }
      this.#reasoningNode.append(event.text);
    },

    retry: (event) => {
      if (event.void) this.#streamingReply = this.#streamingReply?.node.remove();
      else this.#appendNode(event, createElement("p", { class: "note" }, `${getMessage("retry")}: ${event.reason}`));
    },

    model_call: (event) => {
      if (!event.worker && event.purpose === "step") [this.#lastCompletedReply, this.#streamingReply, this.#reasoningNode] = [this.#streamingReply];
    },

    notice: (event) => {
      if (["review", "lost"].includes(event.kind) && !event.worker) this.#lastCompletedReply?.node.classList.add("withdrawn");
      if (event.kind === "progress") this.#progressNode?.remove();
      const note = this.#appendNode(event, createElement("p", { class: "note" }, translateText(event.text)));
      if (event.kind === "progress") this.#progressNode = note;
    },

    plan: (event) => {
      const steps = event.steps.map((item) => createElement("li", { class: item.done && "done" }, item.step));
      const count = createElement("small", {}, `${event.steps.filter((item) => item.done).length} / ${steps.length}`);
      const plan = createElement("section", { class: "card plan" }, createElement("h3", {}, getMessage("plan"), count), createElement("ol", {}, steps));
      if (this.#plans.has(event.worker)) this.#plans.get(event.worker).replaceWith(plan);
      else this.#appendNode(event, plan);
      this.#plans.set(event.worker, plan);
    },

    tool_call: (event) => {
      if (this.#calls.has(event.id)) return; // the call is repeated after a crash
      const outcomeLabel = createElement("small");
      const summary = createElement("summary", {}, createElement("code", {}, event.tool), createElement("span", {}, event.tool !== "delegate" && formatArguments(event.args)), outcomeLabel);
      const node = createElement("details", { class: "call busy" }, summary, createTextBlock("arguments", toText(event.args, 2)));
      this.#calls.set(event.id, { event, node: this.#appendNode(event, node), outcomeLabel });
    },

    tool_result: (event) => {
      if (!this.#calls.has(event.id)) {
        const hasRequest = [...this.#requests.values()].some((item) => item.request.call === event.id);
        if (event.outcome === "ok" || hasRequest) return; // a plan update, or a call that a request card already shows
        this.#eventHandlers.tool_call({ ...event, args: {}, hooks: [] });
      }
      const call = this.#calls.get(event.id);
      call.outcome = event.outcome;
      call.node.className = `call ${event.outcome}`;
      call.outcomeLabel.textContent = event.outcome === "ok" ? formatDuration(event.seconds) : getMessage(this.#finalizationCard ? "cancelled" : event.outcome);
      if (this.#finalizationCard && event.outcome === "error") call.node.className = "call";
      call.node.append(...createTextBlock("result", event.outcome === "ok" ? toText(event.data ?? getMessage("ok"), 2) : event.message));
      this.#progressNode?.remove();
    },

    worker: (event) => {
      if (!this.#workers.has(event.worker)) {
        const [heading, content] = [createElement("h3"), createElement("div", { class: "flow" })];
        this.#appendNode({ worker: event.worker.replace(/\.\d+$/, "") }, createElement("section", { class: "worker" }, heading, content));
        this.#workers.set(event.worker, { heading, content });
      }
      const name = `${event.name || getMessage("worker")} ${event.worker.replace(/^[^.]*\./, "")}`;
      this.#workers.get(event.worker).heading.replaceChildren(name, createElement("span", { title: event.goal }, event.goal), createStatusChip(event.status));
      const resultText = event.status === "failed" ? event.reason : event.status === "completed" && event.answer;
      if (resultText) this.#appendNode(event, createElement("p", { class: "note" }, truncate(resultText, 600)));
      if (FINAL_STATUSES.includes(event.status)) {
        for (const card of this.#requests.values()) if (card.request.worker === event.worker) card.close();
      }
    },

    request: (event) => {
      this.#requests.set(event.id, new RequestCard(this.id, event));
      this.#appendNode(event, this.#requests.get(event.id).node);
    },

    decision: (event) => this.#requests.get(event.id)?.close(event),

    deregister: (event) => {
      for (const card of this.#requests.values()) card.close();
      this.showStopping();
      this.#finalizationCard.node.hidden = event.ending === "completed";
    },

    cleanup: (event) => {
      for (const { node, outcome } of this.#calls.values()) if (!outcome) node.className = "call";
      if (event.answer && event.answer !== this.#lastStreamedReply?.text) {
        this.#streamingReply = undefined;
        this.#eventHandlers.text({ text: event.answer });
      }
      this.#finalizationCard.showReceipt(event);
    },
  };
}
