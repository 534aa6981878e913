// Localization: the console's messages in English and Chinese, and number and time formatting.

const MESSAGES = {
  offline: ["The connection is lost. Trying again… Nothing that you started is cancelled.", "连接已断开，正在重试……已开始的任务不会被取消。"],
  notSent: ["That did not reach the server. Try again.", "未能连接到服务器，请重试。"],
  token: ["Token", "访问令牌"],
  tokenHelp: ["Open the link that the server printed, or enter your token.", "请打开服务器启动时给出的链接，或输入你的访问令牌。"],
  badToken: ["That token is not known.", "令牌无效。"],
  signIn: ["Sign in", "登录"],
  signOut: ["Sign out", "退出"],
  otherLanguage: ["中文", "English"],
  dark: ["Dark", "深色"],
  light: ["Light", "浅色"],
  conversations: ["Conversations", "对话列表"],
  newChat: ["New chat", "新对话"],
  more: ["Show more", "显示更多"],
  earlier: ["Show earlier runs", "显示更早的记录"],
  delete: ["Delete", "删除"],
  reallyDelete: ["Stop this conversation's work and erase it for good?", "停止此对话中的任务并永久删除？"],
  welcome: ["What should I get done?", "需要我做什么？"],
  promise: ["Stop a task at any time: unfinished work is rolled back, and you get a receipt.", "任务可随时停止：未完成的操作会回滚，并给出回执。"],
  message: ["Message", "消息"],
  addToTask: ["Add to the task", "补充任务要求"],
  send: ["Send", "发送"],
  stop: ["Stop", "停止"],
  pending: ["Queued", "排队中"],
  planning: ["Thinking", "思考中"],
  executing: ["Working", "执行中"],
  waiting: ["Waiting for you", "等待你的决定"],
  stopping: ["Stopping", "正在停止"],
  finishing: ["Finishing", "正在收尾"],
  completed: ["Completed", "已完成"],
  failed: ["Failed", "失败"],
  cancelled: ["Cancelled", "已取消"],
  reasoning: ["Reasoning", "思考过程"],
  plan: ["Plan", "计划"],
  worker: ["Worker", "子任务"],
  arguments: ["Arguments", "参数"],
  result: ["Result", "结果"],
  ok: ["done", "完成"],
  error: ["failed", "失败"],
  unknown: ["Outcome unknown", "结果未知"],
  approval: ["Allow this call?", "是否允许此调用？"],
  question: ["A question for you", "需要你回答"],
  limit: ["Go on past the limit?", "已达上限，是否继续？"],
  outage: ["The model is unavailable. Your work is kept, and the server keeps trying.", "模型暂时不可用。已完成的工作已保留，服务器会继续重试。"],
  retryNow: ["Retry now", "立即重试"],
  giveUp: ["Give up", "放弃任务"],
  allow: ["Allow", "允许"],
  always: ["Allow {} in this chat", "本对话中始终允许 {}"],
  editCall: ["Edit", "修改"],
  allowEdited: ["Allow as edited", "按修改后的内容执行"],
  denyCall: ["Deny", "拒绝"],
  whyNot: ["Why not? (optional)", "拒绝原因（可选）"],
  yourReply: ["Your reply", "你的回答"],
  sendReply: ["Reply", "回答"],
  skip: ["Don't answer", "不回答"],
  back: ["Back", "返回"],
  siblings: ["This counts once the other workers have paused or ended. Keep the page open.", "待其他子任务暂停或结束后生效，请保持页面打开。"],
  notJson: ["{} must be valid JSON.", "{} 必须是有效的 JSON。"],
  approve: ["Allowed", "已允许"],
  edit: ["Allowed with changes", "已修改后允许"],
  deny: ["Denied", "已拒绝"],
  reply: ["Answered", "已回答"],
  undecided: ["Not decided", "未作决定"],
  halting: ["Stopping", "停止"],
  undoing: ["Rolling back", "回滚"],
  releasing: ["Releasing", "释放资源"],
  receipt: ["Receipt", "回执"],
  clean: ["Clean", "已清理干净"],
  notClean: ["Not clean", "未清理干净"],
  nothingLeft: ["There was nothing to roll back or release.", "没有需要回滚或释放的内容。"],
  undone: ["Rolled back", "已回滚"],
  released: ["Released", "已释放"],
  standing: ["Stands", "保持生效"],
  leaked: ["Leaked", "清理失败"],
  unstopped: ["Not stopped", "未能停止"],
  stopped: ["Stopped", "已停止"],
  running: ["Still running", "仍在运行"],
  timeline: ["Timeline", "时间线"],
  tokens: ["{} tokens", "{} 个词元"],
  seconds: ["{} s", "{} 秒"],
  milliseconds: ["{} ms", "{} 毫秒"],
  modelCall: ["Model", "模型"],
  retry: ["Trying again", "正在重试"],
};

// Chinese translations of frequent runtime messages. Unmatched messages stay in English.
const TRANSLATION_PATTERNS = [
  [/^This tool asks before it runs\.$/, "此工具运行前需要确认。"],
  [/^This overwrites (.+)\.$/s, "这会覆盖 $1。"],
  [/^(.+) is not a plain document, and a program may load it\.$/s, "$1 不是普通文档，可能会被程序加载。"],
  [/^This call has effects, and the conversation holds outside text[^.]*\.$/, "此调用会产生实际影响，而对话中的外部文本可能左右了它。"],
  [/^The same call was made before, and may have taken effect\. This could repeat it\.$/, "相同的调用此前可能已经生效，再次执行可能造成重复。"],
  [/^Neither you nor a result gave this address[^.]*\.$/, "此地址并非由你或工具结果提供，可能带走私密数据。"],
  [/^It reached its limit of ([\d,]+) steps\.$/, "已达到 $1 步的上限。"],
  [/^This question was answered a short while ago\.$/, "这个问题不久前已回答过。"],
  [/^it has no undo$/, "无法撤销"],
  [/^it was rolled back in case it took effect$/, "以防已经生效，已回滚"],
  [/^it may have taken effect\. Its hook is still owed.*$/, "可能已经生效，清理尚未完成"],
  [/^it may have taken effect\. Check .*\(its key is (\w+)\)$/, "可能已经生效。请到对应服务中核实，必要时手动撤销（标识：$1）"],
  [/^kept as asked$/, "已按要求保留"],
  [/^committed by (.+)$/, "已由 $1 提交"],
  [/^(`.+`) brings it back$/, "可用 $1 恢复"],
];

const preferredLanguage = localStorage.getItem("quiesce language") ?? navigator.language;
export const language = { code: preferredLanguage.startsWith("zh") ? "zh-CN" : "en" };

export const getMessage = (name, value) => (MESSAGES[name]?.[language.code === "en" ? 0 : 1] ?? name).replace("{}", () => value);

export function translateText(text) {
  const translation = language.code !== "en" && TRANSLATION_PATTERNS.find(([pattern]) => pattern.test(text));
  return translation ? text.replace(...translation) : text;
}

export const formatNumber = (value, digits = 0) => value.toLocaleString(language.code, { maximumFractionDigits: digits });

export const formatDuration = (seconds) =>
  seconds < 1 ? getMessage("milliseconds", formatNumber(seconds * 1000)) : getMessage("seconds", formatNumber(seconds, seconds < 60 ? 1 : 0));

export function formatTimestamp(timestamp) {
  const date = new Date(timestamp * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(language.code, isToday ? { timeStyle: "short" } : { month: "short", day: "numeric" });
}
