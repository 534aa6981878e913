// The console's entry point: sign-in, the thread list and the open thread.
import { callApi, followRunEvents, connection, token } from "./api.js";
import { getElement, createElement, isSubmitKey } from "./dom.js";
import { RunView } from "./run.js";
import { language, getMessage, formatTimestamp } from "./words.js";

const RUNS_PAGE_SIZE = 20;
const root = document.documentElement;
let thread = {}; // the open thread: its ID, its run views, and the AbortController of their event streams
let threadSummaries = [];
let pendingSubmission = {}; // an unacknowledged message, which is retried with the same idempotency key

const getHashParameter = (name) => new URLSearchParams(location.hash.slice(1)).get(name);
const getActiveRun = () => thread.views?.at(-1)?.isOpen && thread.views.at(-1);
const createRandomId = () => [...crypto.getRandomValues(new Uint32Array(4))].map((item) => item.toString(16)).join("");
const isDark = () => (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";

function showError(error) {
  if (error.status !== 401) getElement("problem").textContent = error.status ? error.message : getMessage("notSent");
}

function renderLabels() {
  root.lang = language.code;
  for (const node of document.querySelectorAll("[data-say]")) node.textContent = getMessage(node.dataset.say);
  for (const node of document.querySelectorAll("[data-label]")) node.ariaLabel = getMessage(node.dataset.label);
  getElement("theme").textContent = getMessage(isDark() ? "light" : "dark");
}

function renderControls() {
  const run = getActiveRun();
  if (!run && document.activeElement === getElement("stop")) getElement("message").focus();
  getElement("stop").hidden = !run;
  getElement("message").placeholder = getMessage(run ? "addToTask" : "message");
  getElement("welcome").hidden = Boolean(thread.id);
  getElement("delete").hidden = !thread.id;
  getElement("title").textContent = thread.id ? (threadSummaries.find((item) => item.id === thread.id)?.title ?? "") : getMessage("newChat");
  document.title = run?.status === "waiting" ? `● ${getMessage("waiting")} · Quiesce` : "Quiesce";
}

function renderThreads() {
  const focusedHash = document.activeElement?.closest("#threads a")?.hash;
  const renderThread = ({ id, title, status, updated }) => {
    const attributes = { href: `#${new URLSearchParams({ thread: id })}`, "aria-current": id === thread.id && "page" };
    const statusLabel = status !== "completed" && createElement("span", { class: status }, ` · ${getMessage(status)}`);
    return createElement("li", {}, createElement("a", attributes, createElement("span", {}, title), createElement("small", {}, formatTimestamp(updated), statusLabel)));
  };
  getElement("threads").replaceChildren(...threadSummaries.map(renderThread));
  [...getElement("threads").querySelectorAll("a")].find((item) => item.hash === focusedHash)?.focus();
  renderControls();
}

async function loadThreads(cursor) {
  const page = await callApi("GET", `threads?${new URLSearchParams({ limit: 50, ...(cursor && { cursor }) })}`);
  threadSummaries = cursor ? [...threadSummaries, ...page.threads] : page.threads;
  getElement("more").hidden = !page.next_cursor;
  getElement("more").onclick = () => loadThreads(page.next_cursor).catch(showError);
  renderThreads();
}

function createRunView(id) {
  const [view, currentThread] = [new RunView(id), thread];
  const handleEvent = (event) => {
    const cardHadFocus = view.openCardNode?.contains(document.activeElement);
    view.handleEvent(event);
    if (cardHadFocus && document.activeElement === document.body) (view.openCardNode ?? getElement("message")).focus();
    if (event.type !== "status" || view !== currentThread.views.at(-1)) return;
    getElement("spoken").textContent = getMessage(view.status);
    Object.assign(threadSummaries.find((item) => item.id === currentThread.id) ?? {}, { status: view.status });
    renderThreads();
    if (view.status === "waiting" && !getElement("message").value) view.openCardNode?.focus({ preventScroll: true });
  };
  followRunEvents(id, handleEvent, currentThread.abortController.signal).catch(showError);
  return view;
}

async function loadRuns(cursor) {
  const currentThread = thread;
  const page = await callApi("GET", `runs?${new URLSearchParams({ thread_id: currentThread.id, limit: RUNS_PAGE_SIZE, ...(cursor && { cursor }) })}`);
  if (currentThread !== thread) return;
  if (!page.runs.length && !cursor) return location.replace("#");
  const views = page.runs.reverse().map((run) => createRunView(run.id));
  currentThread.views.unshift(...views);
  currentThread.isLoaded = true;
  getElement("runs").prepend(...views.map((view) => view.node));
  getElement("earlier").hidden = !page.next_cursor;
  getElement("earlier").onclick = () => loadRuns(page.next_cursor).catch(showError);
  renderControls();
}

function openThread(id) {
  thread.abortController?.abort();
  thread = { id, views: [], abortController: new AbortController(), isLoaded: !id };
  getElement("runs").replaceChildren();
  getElement("earlier").hidden = true;
  getElement("problem").textContent = "";
  isAutoScrolling = true;
  setSidebarVisible(false);
  renderThreads();
  if (id) loadRuns().catch(showError);
}

async function sendMessage(message) {
  const currentThread = thread;
  if (getActiveRun()) {
    try {
      return await callApi("POST", `runs/${getActiveRun().id}/messages`, { message });
    } catch (error) {
      if (error.status !== 409) throw error; // 409: the run has just ended, so start a new run
    }
  }
  if (pendingSubmission.message !== message || pendingSubmission.thread !== currentThread.id) pendingSubmission = { message, thread: currentThread.id, key: createRandomId() };
  const run = await callApi("POST", "runs", { message, thread_id: currentThread.id, attended: true }, { "Idempotency-Key": pendingSubmission.key });
  pendingSubmission = {};
  if (currentThread === thread && !currentThread.views.some((view) => view.id === run.id)) {
    if (!currentThread.id) history.pushState(null, "", `#${new URLSearchParams({ thread: (currentThread.id = run.thread_id) })}`);
    currentThread.views.push(createRunView(run.id));
    getElement("runs").append(currentThread.views.at(-1).node);
    renderControls();
  }
  loadThreads().catch(() => {});
}

function showSignIn(isTokenRejected) {
  thread.abortController?.abort();
  token.set(null);
  getElement("runs").replaceChildren();
  [getElement("shell").hidden, getElement("gate").hidden] = [true, false];
  getElement("gate-error").textContent = isTokenRejected ? getMessage("badToken") : "";
  getElement("token").focus();
}

function loadFromLocation() {
  if (getHashParameter("token")) {
    token.set(getHashParameter("token"));
    history.replaceState(null, "", location.pathname);
  }
  if (!token.get()) return showSignIn(false);
  [getElement("shell").hidden, getElement("gate").hidden] = [false, true];
  openThread(getHashParameter("thread"));
  loadThreads().catch(() => {});
  if (matchMedia("(hover: hover)").matches) getElement("message").focus();
}

function setSidebarVisible(isVisible) {
  getElement("shell").classList.toggle("drawn", isVisible);
  getElement("menu").ariaExpanded = isVisible;
  if (isVisible) getElement("new").focus();
}

// Scroll to the bottom automatically until the user scrolls up.
let isAutoScrolling = true;
let lastScrollTop = 0;
getElement("scroller").onscroll = ({ target }) => {
  const isAtBottom = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
  isAutoScrolling = isAtBottom || (isAutoScrolling && target.scrollTop >= lastScrollTop);
  lastScrollTop = target.scrollTop;
};
getElement("runs").onclick = ({ target }) => {
  if (target.closest("summary") && !getActiveRun()) isAutoScrolling = false;
};
const resizeObserver = new ResizeObserver(() => isAutoScrolling && getElement("scroller").scrollTo(0, getElement("scroller").scrollHeight));
for (const id of ["runs", "scroller"]) resizeObserver.observe(getElement(id));

getElement("composer").onsubmit = async (event) => {
  event.preventDefault();
  const message = getElement("message").value;
  if (!message.trim() || getElement("send").ariaDisabled === "true") return;
  [getElement("send").ariaDisabled, getElement("problem").textContent, isAutoScrolling] = [true, "", true];
  try {
    await sendMessage(message);
    if (getElement("message").value.startsWith(message)) getElement("message").value = getElement("message").value.slice(message.length);
  } catch (error) {
    showError(error);
  }
  getElement("send").ariaDisabled = false;
};
getElement("message").onkeydown = (event) => {
  if (!isSubmitKey(event)) return;
  event.preventDefault();
  getElement("composer").requestSubmit();
};
getElement("stop").onclick = () => {
  const run = getActiveRun();
  isAutoScrolling = true;
  run.showStopping();
  callApi("POST", `runs/${run.id}/cancel`).catch((error) => (run.hideStopping(), showError(error)));
};
getElement("delete").onclick = () => {
  if (!confirm(getMessage("reallyDelete"))) return;
  callApi("DELETE", `threads/${encodeURIComponent(thread.id)}`).then(() => location.replace("#"), showError);
};
getElement("gate").onsubmit = (event) => {
  event.preventDefault();
  const enteredToken = getElement("token").value.trim().replace(/^.*#token=/, "");
  if (!/^[!-~]+$/.test(enteredToken)) return showSignIn(true);
  token.set(enteredToken);
  getElement("token").value = "";
  loadFromLocation();
};
getElement("language").onclick = () => {
  localStorage.setItem("quiesce language", (language.code = language.code === "en" ? "zh-CN" : "en"));
  renderLabels();
  openThread(thread.id);
};
getElement("theme").onclick = () => {
  localStorage.setItem("quiesce theme", (root.dataset.theme = isDark() ? "light" : "dark"));
  renderLabels();
};
getElement("new").onclick = () => (thread.id ? (location.hash = "") : setSidebarVisible(false), getElement("message").focus());
getElement("leave").onclick = () => ((threadSummaries = []), showSignIn(false));
getElement("menu").onclick = () => setSidebarVisible(!getElement("shell").classList.contains("drawn"));
getElement("veil").onclick = getElement("threads").onclick = () => setSidebarVisible(false);
getElement("side").onkeydown = ({ key }) => {
  if (key === "Escape") setSidebarVisible(false), getElement("menu").focus();
};
connection.onunauthorized = () => token.get() && showSignIn(true);
connection.onchange = (isOnline) => {
  getElement("offline").hidden = isOnline;
  if (isOnline && getElement("problem").textContent === getMessage("notSent")) getElement("problem").textContent = "";
  if (isOnline && token.get()) thread.isLoaded ? loadThreads().catch(() => {}) : loadFromLocation();
};
onhashchange = loadFromLocation;

if (localStorage.getItem("quiesce theme")) root.dataset.theme = localStorage.getItem("quiesce theme");
renderLabels();
loadFromLocation();
