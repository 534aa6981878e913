// The card for a request that needs a user decision: an approval, a question, a limit or a model outage.
import { callApi, parseJson } from "./api.js";
import { toText, formatArguments, createElement, isSubmitKey, escapeControls } from "./dom.js";
import { getMessage, translateText } from "./words.js";

const createButton = (name, onclick, kind, value) => createElement("button", { type: "button", class: kind, onclick }, getMessage(name, value));

function createField(label, value, onenter) {
  const textarea = Object.assign(createElement("textarea", { rows: 1, spellcheck: "false" }), { value });
  textarea.addEventListener("keydown", (event) => onenter && isSubmitKey(event) && (event.preventDefault(), onenter()));
  return [createElement("label", {}, createElement("span", {}, label), textarea), textarea];
}

export class RequestCard {
  isOpen = true;
  #body = createElement("fieldset");
  #error = createElement("p", { class: "error", role: "alert" });

  constructor(runId, request) {
    this.runId = runId;
    this.request = request;
    const heading = getMessage(request.kind === "retry" ? "outage" : request.kind);
    const title = createElement("h3", {}, heading, request.kind === "approval" && createElement("code", {}, request.tool));
    const reasonNode = createElement("p", { class: "why" }, escapeControls(translateText(request.why)));
    const attributes = { class: "card request", tabindex: -1, role: "group", "aria-label": heading };
    this.node = createElement("section", attributes, title, reasonNode, this.#body, this.#error);
    this.#showChoices();
  }

  #renderBody(content, actions, focusTarget) {
    const hadFocus = this.node.contains(document.activeElement);
    this.#error.textContent = "";
    this.#body.replaceChildren(createElement("div", {}, content), createElement("div", { class: "actions" }, actions));
    if (hadFocus) (focusTarget ?? this.node).focus();
  }

  // Renders every argument without truncation.
  #renderArguments() {
    const rows = Object.entries(this.request.args);
    const renderArgument = ([name, value]) => [createElement("dt", {}, escapeControls(name)), createElement("dd", {}, escapeControls(toText(value, 2)))];
    return rows.length > 0 && createElement("dl", {}, rows.map(renderArgument));
  }

  #showChoices() {
    const { kind, scope, args } = this.request;
    const allowButton = createButton("allow", () => this.#submitDecision({ type: "approve" }), "primary");
    const denyRequest = () => this.#submitDecision({ type: "deny" });
    if (kind === "question") {
      const submitReply = () => textarea.value.trim() && this.#submitDecision({ type: "reply", message: textarea.value });
      const [label, textarea] = createField(getMessage("yourReply"), "", submitReply);
      this.#renderBody(label, [createButton("sendReply", submitReply, "primary"), createButton("skip", denyRequest)]);
    } else if (kind === "retry") {
      this.#renderBody([], [createButton("retryNow", () => this.#submitDecision({ type: "approve" }), "primary"), createButton("giveUp", denyRequest)]);
    } else if (kind === "limit") {
      this.#renderBody([], [allowButton, createButton("denyCall", denyRequest)]);
    } else {
      this.#renderBody(this.#renderArguments(), [
        allowButton,
        Object.keys(args).length > 0 && createButton("editCall", () => this.#showEditForm()),
        createButton("denyCall", () => this.#showDenyForm()),
        scope ? createButton("always", () => this.#submitDecision({ type: "approve", always: true }), "quiet", scope.slice(5)) : null,
      ]);
    }
  }

  #showEditForm() {
    const fields = Object.entries(this.request.args).map(([name, value]) => {
      const [label, textarea] = createField(name, toText(value, 2));
      return { name, label, textarea, initialValue: textarea.value, isText: typeof value === "string" };
    });
    const submitEdits = () => {
      const changes = [];
      for (const { name, textarea, isText } of fields.filter((entry) => entry.textarea.value !== entry.initialValue)) {
        try {
          changes.push([name, isText ? textarea.value : parseJson(textarea.value)]);
        } catch {
          this.#error.textContent = getMessage("notJson", name);
          return textarea.focus();
        }
      }
      this.#submitDecision(changes.length ? { type: "edit", args: Object.fromEntries(changes) } : { type: "approve" });
    };
    const actions = [createButton("allowEdited", submitEdits, "primary"), createButton("back", () => this.#showChoices())];
    this.#renderBody(fields.map((entry) => entry.label), actions, fields[0].textarea);
  }

  #showDenyForm() {
    const submitDenial = () => this.#submitDecision({ type: "deny", message: textarea.value.trim() || null });
    const [label, textarea] = createField(getMessage("whyNot"), "", submitDenial);
    this.#renderBody([this.#renderArguments(), label], [createButton("denyCall", submitDenial, "danger"), createButton("back", () => this.#showChoices())], textarea);
  }

  async #submitDecision(decision) {
    if (!this.#body.disabled) this.node.focus();
    this.#body.disabled = true;
    try {
      await callApi("POST", `runs/${this.runId}/decisions`, { decisions: [{ id: this.request.id, ...decision }] });
    } catch (error) {
      if (error.isTooEarly) {
        this.#error.textContent = getMessage("siblings");
        return setTimeout(() => this.isOpen && this.node.isConnected && this.#submitDecision(decision), 4000);
      }
      this.#error.textContent = error.status ? error.message : getMessage("notSent");
      this.#body.disabled = false;
    }
  }

  close(decision) {
    if (!this.isOpen) return;
    this.isOpen = false;
    const { kind, tool, args, why: reason } = this.request;
    const verdict = decision?.verdict ?? "undecided";
    const isApproved = verdict === "approve" || verdict === "edit"; // an approved call is rendered separately, with its arguments
    const description = kind === "approval" ? [createElement("code", {}, tool), " ", !isApproved && formatArguments(args)] : translateText(reason);
    const messageQuote = decision?.message ? [" ", createElement("q", {}, decision.message)] : null;
    this.node.replaceWith(createElement("p", { class: `decided ${verdict}` }, createElement("strong", {}, getMessage(kind === "retry" && isApproved ? "retry" : verdict)), " ", description, messageQuote));
  }
}
