// Gives a cell its `tools` and its `console`, and returns the steps by which the engine drives it.
(send, names) => {
  const { stringify, parse } = JSON;
  const open = new Map();
  const unhandled = new Map();
  let next = 0;
  let state = "running";
  let thrown;

  // JSON with half of a surrogate pair is not read everywhere.
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const emit = (message) => send(stringify(message, whole));
  const isWords = (value) => value instanceof Error || value instanceof RegExp;
  const plain = (_, value) => {
    if (typeof value === "bigint" || isWords(value)) return String(value);
    if (value instanceof Promise) return "[a Promise: await it]";
    if (value instanceof Map) return [...value.keys()].some(Object.isExtensible) ? [...value] : Object.fromEntries(value);
    if (value instanceof Set) return [...value];
    return typeof value === "number" && !Number.isFinite(value) ? String(value) : value;
  };
  const show = (value) => {
    if (typeof value !== "object" || isWords(value)) return String(value);
    try {
      return stringify(value, plain);
    } catch (error) {
      return `[${error.message}]`;
    }
  };
  const print = (...values) => {
    const text = values.map(show).join(" ") + "\n";
    for (const piece of text.length > 1 << 20 ? text.match(/.{1,65536}/gsu) : [text]) emit({ print: piece });
  };

  globalThis.ToolError = class ToolError extends Error {};
  ToolError.prototype.name = "ToolError";
  const caller = (tool) => (input = {}) =>
    new Promise((resolve, reject) => {
      emit({ call: next, tool, input });
      open.set(next++, { resolve, reject, error: new ToolError() });
    });
  const known = Object.fromEntries(names.map((name) => [name, caller(name)]));
  // The controller says why any other name cannot be called.
  const isName = (name) => typeof name === "string" && !["then", "toJSON"].includes(name);
  globalThis.tools = new Proxy(known, { get: (_, name) => known[name] ?? (isName(name) ? caller(name) : undefined) });
  globalThis.console = Object.fromEntries(["log", "info", "warn", "error", "debug", "dir", "table"].map((name) => [name, print]));
  Object.defineProperty(globalThis, "__rejected", {
    value: (promise, reason, isHandled) => (isHandled ? unhandled.delete(promise) : unhandled.set(promise, reason)),
  });

  const describe = (error) => {
    const frames = String(error?.stack ?? "").split("\n").filter((frame) => frame.includes("cell:"));
    const more = error instanceof ToolError ? [error.body?.slice(0, 2000), error.hint && `hint: ${error.hint}`] : [];
    return [show(error), ...more.filter(Boolean), ...frames.slice(0, 5)].join("\n").toWellFormed();
  };
  return {
    start: (cell) => cell().then(() => (state = "done"), (error) => ((state = "threw"), (thrown = error))),
    answer(line) {
      const { id, value, error: failure } = parse(line);
      const { resolve, reject, error } = open.get(id);
      open.delete(id);
      failure ? reject(Object.assign(error, failure)) : resolve(value);
    },
    isWaiting: () => state !== "threw" && open.size > 0,
    error() {
      if (state === "threw") return describe(thrown);
      if (open.size > 0) return null;
      if (unhandled.size > 0) return describe(unhandled.values().next().value);
      return state === "running" ? "the cell awaits a promise that nothing will settle" : null;
    },
  };
};
