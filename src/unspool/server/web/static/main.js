// The conversation: its list, its messages, and taking a turn.
import { call, events } from "./api.js";
import { buildControls, chosenSettings } from "./controls.js";
import { byId, element } from "./dom.js";
import { markdown } from "./markdown.js";
import { colouredTokens } from "./tokens.js";

const STATES = { outside: "outside the window", recalled: "recalled" };
const SHOWN = 200; // messages, until earlier ones are asked for
const odds = new Map(); // by a reply's text, for the replies made in this tab
let chat, context, running, shown, preparing;

function report(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
}

function message(said, index) {
  const tokens = byId("odds").checked && (said.odds ?? odds.get(said.content));
  const body = element("div", { className: "body" },
    said.reasoning ? element("details", {}, element("summary", {}, "Reasoning"), markdown(said.reasoning)) : null,
    tokens?.length && said.role === "assistant" ? colouredTokens(tokens) : markdown(said.content));
  const last = index === chat.messages.length - 1;
  const label = [said.name ?? said.role, STATES[said.state], said.pinned && "pinned"].filter(Boolean).join(" · ");
  return element("article", { className: `${said.role} ${said.state ?? ""}` },
    element("div", { className: "who" }, element("span", {}, label),
      !running && element("button", { onclick: () => edit(body, said, index) }, "Edit"),
      !running && last && said.role === "assistant" && element("button", { onclick: regenerate }, "Regenerate")),
    body);
}

function edit(body, said, index) {
  const text = element("textarea", { value: said.content, rows: 4, "aria-label": "Edited message" });
  const save = () => {
    const answered = said.role === "user" && index >= chat.messages.length - 2;
    const messages = chat.messages.with(index, { ...said, content: text.value });
    turn({ action: "edit", index, text: text.value }, answered && messages.at(-1).role === "assistant" ? messages.slice(0, -1) : messages);
  };
  body.replaceChildren(text, element("button", { className: "primary", onclick: save }, "Save"), " ", element("button", { onclick: draw }, "Cancel"));
  text.focus();
}

function keepingTheEnd(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function draw() {
  const first = Math.max(0, chat.messages.length - shown);
  const earlier = element("button", { onclick: () => ((shown += SHOWN), draw()) }, `Show earlier messages (${first})`);
  keepingTheEnd(() => byId("messages").replaceChildren(
    ...(first ? [earlier] : []), ...chat.messages.slice(first).map((said, at) => message(said, first + at))));
  byId("messages").setAttribute("aria-busy", Boolean(running));
  byId("setup").hidden = chat.messages.length > 0;
  byId("room-setup").hidden = !chat.cast;
  byId("system-label").textContent = chat.cast ? "Scenario" : "System prompt";
  byId("text").placeholder = chat.cast ? "Say something, or send nothing to let them talk on" : "Message";
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  Object.assign(byId("meter"), { max: context, value: chat.used });
  byId("meter-text").textContent = `${chat.used} of ${context} tokens`;
}

function target() {
  if (chat.id) return { id: chat.id };
  const person = (line) => ({ name: line.split(":")[0], description: line.split(":").slice(1).join(":").trim() });
  const cast = chat.cast && byId("cast").value.split("\n").filter((line) => line.trim()).map(person);
  return { system: byId("system").value, cast, order: byId("order").value };
}

// `messages` is what to show until the server says how the history stands.
async function turn(action, messages) {
  const mine = chat, before = chat.messages;
  const reply = { role: "assistant", content: "", reasoning: "", odds: [] };
  const body = { ...target(), ...action, ...chosenSettings() };
  let failed = false, frame;
  running = new AbortController();
  mine.messages = messages;
  report(null);
  draw();
  try {
    for await (const event of events("turn", { body, signal: running.signal })) {
      if (event.chat) {
        Object.assign(mine, event.chat);
      } else if ("id" in event) {
        Object.assign(mine, { id: event.id, messages: [...messages, Object.assign(reply, { name: event.speaker ?? undefined })] });
        draw();
      } else {
        reply.content += event.text;
        reply.reasoning += event.reasoning;
        reply.odds.push(...event.odds);
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(() => mine === chat && keepingTheEnd(() => byId("messages").lastChild.replaceWith(message(reply, -1))));
      }
    }
  } catch (error) {
    failed = error.name !== "AbortError";
    if (failed) report(error);
    Object.assign(mine, mine.id ? await call(`chats/${mine.id}`).catch(() => ({})) : { messages: before });
  }
  if (failed && action.action === "send" && !byId("text").value) byId("text").value = action.text;
  if (reply.odds.length) odds.set(mine.messages.at(-1)?.content, reply.odds);
  cancelAnimationFrame(frame);
  running = null;
  draw();
  if (document.activeElement === document.body) byId("text").focus(); // the button that had the focus is gone
  await listChats();
  prepare();
}

const regenerate = () => turn({ action: "regenerate" }, chat.messages.slice(0, -1));

function send(event) {
  event.preventDefault();
  const text = byId("text").value;
  if (running || (!text.trim() && !chat.cast)) return;
  byId("text").value = "";
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  turn({ action: "send", text }, text.trim() ? [...chat.messages, { role: "user", content: text }] : chat.messages);
}

// One request at a time, and only whole words, since the last word's tokens still change.
async function prepare() {
  if (running || preparing) return;
  const words = () => byId("text").value.slice(0, 4000).replace(/\s*[A-Za-z]*$/, "");
  const text = words();
  if (chat.prepared === `${chat.messages.length} ${text}`) return;
  chat.prepared = `${chat.messages.length} ${text}`;
  preparing = true;
  await call("prepare", { body: { ...target(), text } }).catch(() => {}); // sending reports any fault
  preparing = false;
  prepare();
}

function show(opened) {
  running?.abort();
  [chat, shown] = [opened, SHOWN];
  togglePanel(null);
  report(null);
  draw();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("text").focus();
  return listChats();
}

const startNew = (cast) => show({ id: null, messages: [], used: 0, cast });
const open = (id) => call(`chats/${id}`).then(show).catch(report);

async function remove({ id, title }) {
  if (!confirm(`Delete "${title.slice(0, 60)}" for good?`)) return;
  await call(`chats/${id}`, { method: "DELETE" }).catch(report);
  await (id === chat.id ? startNew(null) : listChats());
}

async function listChats() {
  history.replaceState(null, "", chat.id ? `#${chat.id}` : "/");
  const entry = (stored) => element("li", {},
    element("button", { onclick: () => open(stored.id), "aria-current": stored.id === chat.id }, stored.kind === "room" ? "Room: " : "", stored.title),
    element("button", { onclick: () => remove(stored), "aria-label": `Delete chat ${stored.id}` }, "×"));
  await call("chats").then((all) => byId("chat-list").replaceChildren(...all.map(entry)), report);
}

function togglePanel(wanted) {
  for (const name of ["chats", "settings"]) {
    const isOpen = byId(name).classList.toggle("open", name === wanted && !byId(name).classList.contains("open"));
    byId(`toggle-${name}`).setAttribute("aria-expanded", isOpen);
  }
}

byId("composer").onsubmit = send;
byId("text").onkeydown = (event) => { if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event); };
byId("text").oninput = prepare;
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => startNew(null);
byId("new-room").onclick = () => startNew([]);
byId("odds").onchange = draw;
byId("toggle-chats").onclick = () => togglePanel("chats");
byId("toggle-settings").onclick = () => togglePanel("settings");
addEventListener("keydown", (event) => { if (event.key === "Escape" && !byId("token").open) running?.abort(); });

try {
  const wanted = Number(location.hash.slice(1));
  const setup = await call("setup");
  context = setup.context;
  byId("model").textContent = setup.model;
  buildControls(setup);
  await startNew(null);
  if (wanted) await open(wanted);
} catch (error) {
  report(error);
}
