//! Loading, describing and converting models.

use std::ops::ControlFlow;

use redpoll::{Engine, EngineOptions, LoadOptions};

use crate::{
    arguments::{CText, Out, free, given, produce},
    buffer::Buffer,
    error::{Status, attempt},
};

/// `redpoll_model`. Whatever is made from one holds a clone.
#[derive(Clone)]
pub struct Model {
    pub weights: redpoll::Model,
    pub engine: Engine,
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_load(name: CText, options: CText, model: Out<'_, Model>) -> Status {
    produce(model, || {
        let name = name.path("name")?;
        let engine = Engine::new(&EngineOptions::default().with_json(&options.json("options")?)?)?;
        Ok(Model { weights: engine.load(name)?, engine })
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_info(model: Option<&Model>, json: Out<'_, Buffer>) -> Status {
    produce(json, || Ok(Buffer::json(given(model, "model")?.weights.info())))
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_free(model: Option<Box<Model>>) {
    free(model);
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_convert(name: CText, output: CText, options: CText) -> Status {
    attempt(|| {
        let options = LoadOptions::weights_from_json(&options.json("options")?)?;
        redpoll::convert(
            name.path("name")?,
            output.path("output")?,
            &options,
            |_| ControlFlow::Continue(()),
        )?;
        Ok(())
    })
}
