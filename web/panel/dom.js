// Every element is made here. Strings become text nodes, so a name from a file can never be markup.

export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") element.style.cssText = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A browser gives no clipboard to a page on plain http, which is how ComfyUI is reached on another machine.
    const field = make("textarea", { style: "position: fixed; opacity: 0" }, text);
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

export function copyButton(label, text, title = text) {
  const button = make("button", { type: "button", title, onclick }, label);
  async function onclick() {
    button.textContent = (await copy(text)) ? "Copied" : "Not allowed";
    setTimeout(() => (button.textContent = label), 1200);
  }
  return button;
}
