// A reply as tokens coloured by surprise, each of which opens its alternatives.
import { byId, element } from "./dom.js";

const percent = (share) => `${(100 * share).toFixed(share < 0.001 && share > 0 ? 3 : 1)}%`;

function explain(token) {
  const isDrawn = (odds) => odds.text === token.text && odds.logprob === token.logprob;
  const rivals = token.top.some(isDrawn) ? token.top : [...token.top, token];
  const row = (tag, cells, className = "") => element("tr", { className }, cells.map((cell) => element(tag, {}, cell)));
  byId("token-body").replaceChildren(
    element("table", {},
      row("th", ["token", "model's odds", "final odds", "removed by"]),
      rivals.map((odds) => row("td",
        [element("code", {}, JSON.stringify(odds.text)), percent(Math.exp(odds.logprob)), percent(odds.final), odds.removedBy ?? ""],
        isDrawn(odds) ? "drawn" : ""))),
    element("p", {}, "Candidates left: ", token.stages.map(([stage, left]) => `${stage} ${left}`).join(" → ") || "all"),
  );
  byId("token").showModal();
}

export function colouredTokens(tokens) {
  // One tab stop for the whole reply; the arrow keys move within it.
  const spans = tokens.map((token, index) => {
    const span = element("span", { role: "button", tabIndex: index ? -1 : 0, onclick: () => explain(token) }, token.text);
    span.style.setProperty("--surprise", 1 - Math.exp(token.logprob));
    span.onkeydown = (event) => {
      const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      if (step) spans[index + step]?.focus();
      else if (event.key === "Enter" || event.key === " ") explain(token);
      else return;
      event.preventDefault();
    };
    return span;
  });
  return element("div", { className: "tokens" }, spans);
}
