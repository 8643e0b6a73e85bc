// The choice of model. A tuned state is offered as a model, as it is in /v1/models.

import { listModels } from "./api.js";
import { byId, updateChildren } from "./dom.js";
import { load, store } from "./storage.js";

const select = byId("model");

let models = [];
/** The name that the user or the open chat wants, which the server may not have. */
let wanted = load("model");

const writesText = (model) => !["embedding", "reranker"].includes(model.kind);

/** The entry of /v1/models that the next message goes to, or undefined while there is no list. */
export function chosenModel() {
  return models.find(({ id }) => id === wanted) ?? models.find(({ loaded }) => loaded) ?? models[0];
}

export function preferModel(name) {
  wanted = name;
  showChoice();
}

export async function refreshModels(signal) {
  models = (await listModels(signal)).filter(writesText);
  if (!models.length) throw new Error("This server has no model that writes text.");
  const options = models.map(({ id, parent }) => new Option(parent ? `${id} (${parent})` : id, id));
  updateChildren(select, options);
  showChoice();
}

function showChoice() {
  const model = chosenModel();
  select.hidden = !model;
  if (!model) return;
  select.value = model.id;
  byId("greeting").textContent = isContinuing(model)
    ? "This model has no chat template. It continues your text."
    : "Ask the model anything.";
}

export const isContinuing = (model) => model.has_chat_template === false;

select.addEventListener("change", () => {
  store("model", select.value);
  preferModel(select.value);
});
