// Talking to the server. The key is asked for when it is refused, and kept only in this tab.
import { byId } from "./dom.js";

async function askForKey() {
  const dialog = byId("key-dialog");
  if (!dialog.open) dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  sessionStorage.setItem("key", byId("key").value);
}

async function request(path, { body, ...options } = {}) {
  for (;;) {
    const headers = { authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}`, "content-type": "application/json" };
    const response = await fetch(`/page/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), ...options });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error((await response.json()).error.message);
    await askForKey();
  }
}

export const call = async (path, options) => (await request(path, options)).json();

export async function* events(path, options) {
  const reader = (await request(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (pending + read.value).split("\n\n");
    pending = whole.pop();
    const data = whole.filter((line) => line.startsWith("data: ")); // the others only keep the stream alive
    for (const event of data.map((line) => JSON.parse(line.slice("data: ".length)))) {
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
