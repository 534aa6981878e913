// Shows the stop, rollback and release phases of a run, and then its receipt.
import { formatArguments, createElement } from "./dom.js";
import { renderInline } from "./markdown.js";
import { formatDuration, getMessage, translateText } from "./words.js";

const RECEIPT_SECTIONS = ["leaked", "unstopped", "undone", "released", "standing", "unknown", "stopped", "running"];
const PHASES = ["halting", "undoing", "releasing"];

function renderReceiptItem(section, { tool, args, note }) {
  const noteNode = note ? createElement("small", {}, note.startsWith("`") ? renderInline(translateText(note)) : translateText(note)) : null;
  return createElement("li", { class: section }, createElement("strong", {}, getMessage(section)), createElement("span", {}, createElement("code", {}, tool), " ", formatArguments(args), noteNode));
}

export class FinalizationCard {
  #phaseList = createElement("ol", { class: "steps" }, PHASES.map((name) => createElement("li", {}, getMessage(name))));
  #title = createElement("h3", { hidden: true });
  #itemList = createElement("ul", { class: "lines" });
  #finishedHooks = new Set();
  node = createElement("section", { class: "card ending" }, this.#phaseList, this.#title, this.#itemList);

  // `calls` maps each call ID of the run to its `tool_call` event and current outcome.
  constructor(calls) {
    this.calls = calls;
    this.#setPhase(0);
  }

  #setPhase(phaseIndex) {
    [...this.#phaseList.children].forEach((node, index) => (node.className = index < phaseIndex ? "done" : index === phaseIndex ? "busy" : ""));
  }

  handleEvent(event) {
    if (!this.#title.hidden) return;
    if (event.type === "deregister") this.deregisterEvent = event;
    if (event.type === "hook") {
      this.#finishedHooks.add(`${event.hook} ${event.id}`);
      const section = { done: event.hook === "undo" ? "undone" : "released", declined: "standing", failed: "leaked" };
      this.#itemList.append(renderReceiptItem(section[event.result], { ...event, args: this.calls.get(event.id)?.event.args ?? {} }));
    }
    const calls = [...this.calls.values()];
    const isUndoPending = ({ event, outcome }) => event.hooks.includes("undo") && outcome !== "error" && !this.#finishedHooks.has(`undo ${event.id}`);
    if (this.deregisterEvent && (this.#finishedHooks.size || calls.every((item) => item.outcome || item.event.tool === "delegate"))) {
      this.#setPhase(this.deregisterEvent.rollback && calls.some(isUndoPending) ? 1 : 2);
    }
  }

  showReceipt({ receipt, at }) {
    const lines = RECEIPT_SECTIONS.flatMap((section) => receipt[section].map((item) => renderReceiptItem(section, item)));
    const wasStopped = this.deregisterEvent && this.deregisterEvent.ending !== "completed";
    this.seconds ??= at - this.deregisterEvent?.at;
    this.#setPhase(PHASES.length);
    this.#phaseList.hidden = !wasStopped;
    this.node.hidden = !wasStopped && !lines.length;
    this.#title.hidden = false;
    this.#title.replaceChildren(
      getMessage("receipt"),
      createElement("span", { class: `chip ${receipt.clean ? "completed" : "failed"}` }, getMessage(receipt.clean ? "clean" : "notClean")),
      wasStopped ? createElement("small", {}, formatDuration(this.seconds)) : "",
    );
    this.#itemList.replaceChildren(...(lines.length ? lines : [createElement("li", { class: "none" }, getMessage("nothingLeft"))]));
  }
}
