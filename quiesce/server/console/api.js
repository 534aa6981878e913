// HTTP and server-sent events client for the service.

export const FINAL_STATUSES = ["completed", "failed", "cancelled"];
const IDLE_TIMEOUT_MS = 35_000; // three heartbeats
const TOKEN_STORAGE_KEY = `quiesce token ${location.pathname}`;

export const connection = { onchange: () => {}, onunauthorized: () => {}, isOnline: true };
export const token = {
  get: () => localStorage.getItem(TOKEN_STORAGE_KEY),
  set: (value) => (value ? localStorage.setItem(TOKEN_STORAGE_KEY, value) : localStorage.removeItem(TOKEN_STORAGE_KEY)),
};

// Preserves unsafe integers, so that an approval card does not show a rounded 19-digit ID.
export const parseJson = (text) =>
  JSON.parse(text, (key, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function waitForReconnect() {
  if (!connection.isOnline) return;
  connection.onchange((connection.isOnline = false));
  while (!connection.isOnline) {
    await sleep(1000);
    const response = await fetch("health", { signal: AbortSignal.timeout(5000) }).catch(() => null);
    const health = await response?.json().catch(() => null);
    if (["ok", "canary failed"].includes(health?.status)) connection.onchange((connection.isOnline = true));
  }
}

async function sendRequest(path, { headers, ...options } = {}) {
  let response;
  try {
    response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${token.get()}`, ...headers } });
  } catch (error) {
    if (!options.signal?.aborted) waitForReconnect();
    throw Object.assign(error, { status: 0 });
  }
  if (response.ok) return response;
  if (response.status === 401) connection.onunauthorized();
  if (response.status > 501) waitForReconnect();
  const errorBody = await response.json().catch(() => ({}));
  throw Object.assign(new Error(errorBody.error ?? `HTTP ${response.status}`), { status: response.status, isTooEarly: response.status === 409 && response.headers.has("Retry-After") });
}

export async function callApi(method, path, body, headers) {
  const response = await sendRequest(path, { method, headers, body: body && JSON.stringify(body) });
  return response.status === 204 ? null : parseJson(await response.text());
}

async function* readSseMessages(response, resetIdleTimer) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", chunk; !(chunk = await reader.read()).done; ) {
    resetIdleTimer();
    const parts = (buffer + chunk.value).split("\n\n");
    buffer = parts.pop();
    for (const part of parts) {
      const fields = Object.fromEntries(part.split("\n").map((line) => line.match(/^([^:]*):? ?(.*)$/s).slice(1)));
      if (fields.data) yield fields;
    }
  }
}

// Calls `onevent` once per event of the run, reconnecting as needed, until the run ends or `signal` aborts.
export async function followRunEvents(runId, onevent, signal) {
  let lastEventId, hasEnded, timer;
  while (!signal.aborted && !hasEnded) {
    const idleController = new AbortController();
    const resetIdleTimer = () => {
      clearTimeout(timer);
      timer = setTimeout(() => idleController.abort(), IDLE_TIMEOUT_MS);
    };
    try {
      resetIdleTimer();
      const headers = lastEventId ? { "Last-Event-ID": lastEventId } : {};
      const response = await sendRequest(`runs/${runId}/events`, { headers, signal: AbortSignal.any([signal, idleController.signal]) });
      if (response.status === 204) return;
      for await (const message of readSseMessages(response, resetIdleTimer)) {
        const event = parseJson(message.data);
        lastEventId = message.id;
        hasEnded ||= event.type === "status" && FINAL_STATUSES.includes(event.status);
        onevent(event);
      }
    } catch (error) {
      if (error.status >= 400 && error.status < 500) throw error;
    } finally {
      clearTimeout(timer);
    }
    if (!signal.aborted && !hasEnded) await Promise.race([waitForReconnect(), sleep(3000)]).then(() => sleep(200));
  }
}
