//! The options of loading a model.

use serde_json::Value;

use super::{
    Fields, Rule, Setting, deserialize_with_json,
    fields::{Layers, read_object, read_objects},
    rules,
};
use crate::{DType, Error, LoadOptions, Result, RoleNames};

/// What converting takes too.
const WEIGHT_RULES: &[Rule<LoadOptions>] = rules! {
    quant: String, "Converts the weights to this type while loading, such as `Q8_0` or `R4`.",
        |options, name| options.quant(weight_type(&name)?);
    lora: Vec<Value>, "Merges LoRA files into the weights: a list of `{path, alpha}`.",
        |options, list| with_loras(options, &list)?;
    tuned_state: String, "Starts every sequence from the tuned RWKV state in this file.",
        |options, path| options.tuned_state(path);
    tokenizer: String, "Uses this tokenizer instead of the model's: a file, a folder, `world` or `bytes`.",
        |options, name| options.tokenizer(name);
    chat_template: String, "Replaces the model's chat template with this Jinja text.",
        |options, source| options.chat_template(source);
};

const MODEL_RULES: &[Rule<LoadOptions>] = rules! {
    role_names: Value, "Writes messages as `Name: text`: an object of `{system, user, assistant, separator}`.",
        |options, names| options.role_names(read_object(&names, "`role_names`", role_names)?);
    context: usize, "The most tokens in a sequence, if that is to be fewer than the model allows.",
        |options, tokens| options.context(tokens);
    threads: usize, "The threads to run on. The default, 0, is one for each physical core.",
        |options, count| options.threads(count);
    gpu: String, "Uses the GPU whose name contains this, for every layer unless `gpu_layers` is given.",
        |options, name| options.gpu_if_present(name);
    gpu_layers: Layers, "Runs this many of the last layers on a GPU. `all` moves the head too.",
        |options, Layers(count)| options.gpu_layers(count);
};

impl LoadOptions {
    /// Puts the fields of a JSON object over these options.
    pub fn with_json(self, object: &Value) -> Result<Self> {
        read_object(object, "the options", |fields| self.take_from(fields))
    }

    /// The options of [`convert`](crate::convert) from a JSON object, which may have only the fields that
    /// change what is written.
    pub fn weights_from_json(object: &Value) -> Result<Self> {
        read_object(object, "the options", |fields| Rule::apply_all(WEIGHT_RULES, Self::default(), fields))
    }

    /// The fields that [`with_json`](Self::with_json) takes.
    pub fn settings() -> impl Iterator<Item = Setting> {
        WEIGHT_RULES.iter().chain(MODEL_RULES).map(|rule| rule.setting)
    }

    pub(crate) fn take_from(self, fields: &mut Fields<'_>) -> Result<Self> {
        let options = Rule::apply_all(WEIGHT_RULES, self, fields)?;
        Rule::apply_all(MODEL_RULES, options, fields)
    }
}

deserialize_with_json!(LoadOptions);

fn weight_type(name: &str) -> Result<DType> {
    name.parse().map_err(|error| Error::invalid(format!("`quant` in the options: {error}")))
}

fn with_loras(mut options: LoadOptions, list: &[Value]) -> Result<LoadOptions> {
    let lora = |fields: &mut Fields<'_>| Ok((fields.require::<String>("path")?, fields.take("alpha")?));
    for (path, alpha) in read_objects(list, "lora", lora)? {
        options = options.lora(path, alpha);
    }
    Ok(options)
}

fn role_names(fields: &mut Fields<'_>) -> Result<RoleNames> {
    let mut names = RoleNames::default();
    names.system = fields.take("system")?.unwrap_or(names.system);
    names.user = fields.take("user")?.unwrap_or(names.user);
    names.assistant = fields.take("assistant")?.unwrap_or(names.assistant);
    names.separator = fields.take("separator")?.unwrap_or(names.separator);
    Ok(names)
}
