//! Loading, describing and converting models.

use std::ops::ControlFlow;

use redpoll::{
    CacheOptions, DType, LoadOptions, RoleNames, Scheduler,
    internal::{
        self, SharedScheduler,
        json::{Field, Fields},
    },
};
use serde_json::{Value, json};

use crate::{
    arguments::{CText, Out, free, given, produce},
    buffer::Buffer,
    error::{Failure, Result, Status, attempt},
};

/// `redpoll_model`. Whatever is made from one holds a clone.
#[derive(Clone)]
pub struct Model {
    pub weights: redpoll::Model,
    pub scheduler: SharedScheduler,
}

struct Layers(usize);

impl Field for Layers {
    fn expected() -> String {
        "a whole number, or \"all\"".into()
    }

    fn read(value: &Value) -> Option<Self> {
        usize::read(value).or_else(|| internal::parse_gpu_layers(value.as_str()?).ok()).map(Self)
    }
}

/// Applies `set` if the option has a value.
fn with<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// The options that loading and converting share.
fn weight_options(fields: &mut Fields<'_>) -> Result<LoadOptions> {
    let quant = fields.take::<String>("quant")?.map(|name| name.parse::<DType>()).transpose();
    let quant = quant.map_err(|error| Failure::argument(format!("`quant` in the options: {error}")))?;
    let mut options = LoadOptions::default().quant(quant);
    options = with(options, fields.take::<String>("tokenizer")?, LoadOptions::tokenizer);
    options = with(options, fields.take::<String>("tuned_state")?, LoadOptions::tuned_state);
    let loras = fields.objects("lora", |lora| Ok((lora.require::<String>("path")?, lora.take("alpha")?)))?;
    Ok(loras.into_iter().fold(options, |options, (path, alpha)| options.lora(path, alpha)))
}

fn role_names(value: &Value) -> Result<RoleNames> {
    let (mut fields, mut names) = (Fields::new(value, "`role_names`")?, RoleNames::default());
    let RoleNames { system, user, assistant, separator, .. } = &mut names;
    for (key, name) in
        [("system", system), ("user", user), ("assistant", assistant), ("separator", separator)]
    {
        if let Some(chosen) = fields.take(key)? {
            *name = chosen;
        }
    }
    fields.finish()?;
    Ok(names)
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_load(name: CText, options: CText, model: Out<'_, Model>) -> Status {
    produce(model, || {
        let options = options.json("options")?;
        let mut fields = Fields::new(&options, "the options")?;
        let threads = fields.take("threads")?.unwrap_or(0);
        let mut options = weight_options(&mut fields)?.threads(threads);
        let names = fields.take("role_names")?.as_ref().map(role_names).transpose()?;
        options = with(options, names, LoadOptions::role_names);
        options =
            with(options, fields.take("gpu_layers")?.map(|Layers(count)| count), LoadOptions::gpu_layers);
        options = with(options, fields.take::<String>("gpu")?, LoadOptions::gpu);
        let max_batch = fields.take("max_batch")?;
        let cache = with(CacheOptions::default(), fields.take("cache_bytes")?, CacheOptions::memory_bytes);
        let cache = with(cache, fields.take::<String>("cache_folder")?, CacheOptions::folder);
        fields.finish()?;

        let weights = redpoll::Model::load(name.path("name")?, &options)?;
        let own = weights.clone();
        let make = move || with(Scheduler::new(&own, threads), max_batch, Scheduler::max_batch).cache(&cache);
        Ok(Model { weights, scheduler: SharedScheduler::new(make)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_info(model: Option<&Model>, json: Out<'_, Buffer>) -> Status {
    produce(json, || {
        let info = given(model, "model")?.weights.info();
        let sizes = info.weight_bytes.iter().map(|(dtype, bytes)| (dtype.to_string(), *bytes));
        Ok(Buffer::json(&json!({
            "architecture": info.architecture,
            "vocab_size": info.vocab_size,
            "width": info.width,
            "layers": info.layers,
            "context": info.context,
            "flat_state_len": info.flat_state_len,
            "parameters": info.parameters,
            "weight_bytes": sizes.collect::<Value>(),
            "kernels": info.kernels,
            "gpu": info.gpu,
            "gpu_layers": info.gpu_layers,
        })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_free(model: Option<Box<Model>>) {
    free(model);
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_convert(name: CText, output: CText, options: CText) -> Status {
    attempt(|| {
        let options = options.json("options")?;
        let mut fields = Fields::new(&options, "the options")?;
        let options = weight_options(&mut fields)?;
        fields.finish()?;
        internal::convert(name.path("name")?, output.path("output")?, &options, |_| {
            ControlFlow::Continue(())
        })?;
        Ok(())
    })
}
