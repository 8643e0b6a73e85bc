// The settings, which all tabs share, and their dialog. Only Save stores anything.

import { byId } from "./dom.js";
import { load, store } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

/** Each field's text by its name. */
let settings = loadSettings();
/** The settings as they were when the dialog opened. */
let shown;

function loadSettings() {
  const stored = load("settings");
  const valid = {};
  for (const field of fields) {
    const probe = field.cloneNode(true);
    probe.value = stored?.[field.name] ?? "";
    valid[field.name] = probe.validity.valid ? probe.value : "";
  }
  return valid;
}

export const systemMessage = () => (settings.system.trim() ? settings.system : null);

/** Whether the model should think first, or undefined to leave that to it. */
export const thinking = () => ({ on: true, off: false })[settings.thinking];

/** The numbers that are set, by their names in a request. */
export function samplingFields() {
  const given = fields.filter(({ type, name }) => type === "number" && settings[name]);
  return Object.fromEntries(given.map(({ name }) => [name, Number(settings[name])]));
}

addEventListener("storage", ({ key }) => {
  if (key === "settings") settings = loadSettings();
});

byId("open-settings").addEventListener("click", () => {
  shown = { ...settings };
  for (const field of fields) field.value = shown[field.name];
  dialog.showModal();
});

byId("cancel-settings").addEventListener("click", () => dialog.close());

form.addEventListener("submit", () => {
  // Another tab may have changed the other fields while this dialog was open.
  for (const { name, value } of fields) {
    if (value !== shown[name]) settings[name] = value;
  }
  store("settings", settings);
});
