//! Loading models within the budget, and unloading them to make room.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use super::{Engine, EngineOptions};
use crate::{
    LoadOptions, Model, Reservation, Result,
    arch::STEP_ROWS,
    budget::{Budget, MEMORY_PATIENCE},
    lock,
    model::Loaded,
};

/// The pause before looking again for memory that busy models hold.
const RETRY: Duration = Duration::from_millis(20);

/// Loading a model unloads idle ones until this part of the limit is left for states and scratch.
const WORKING_SHARE: u64 = 8;

#[derive(Default)]
pub(super) struct Catalog {
    offers: Mutex<Vec<Offer>>,
    /// Held during a load, so that two do not both count on the same room.
    loading: Mutex<()>,
}

struct Offer {
    name: String,
    source: PathBuf,
    /// The workshop keeps the model alive until it is unloaded.
    loaded: Weak<Loaded>,
    used: Instant,
}

impl Offer {
    fn model(&self) -> Option<Model> {
        self.loaded.upgrade().map(Model)
    }
}

/// The model that guesses for all the others.
pub(super) struct DraftModel {
    pub name: String,
    pub model: Model,
    _memory: Reservation,
}

impl DraftModel {
    pub fn load(options: &EngineOptions, budget: &Budget) -> Result<Option<Self>> {
        let Some(source) = options.draft.as_ref().filter(|_| options.speculates) else { return Ok(None) };
        let name = source.display().to_string();
        let what = format!("the draft model {name}");
        let mut own = LoadOptions::default().threads(options.load.threads).quant(options.load.quant);
        own.on_download.clone_from(&options.load.on_download);
        let (limit, subject) = (budget.clone(), what.clone());
        let model =
            Model::load(source, &own.before_reading(move |bytes| limit.check_possible(&subject, bytes)))?;
        let mut memory = budget.lasting_reservation();
        memory.resize_for(&what, model.memory() + model.scratch_bytes(STEP_ROWS) as u64)?;
        Ok(Some(Self { name, model, _memory: memory }))
    }
}

impl Engine {
    /// Loads a model as [`Model::load`] does, to stay for as long as the engine. One that the memory limit
    /// has no room for is refused before its weights are read.
    pub fn load(&self, name: impl AsRef<Path>) -> Result<Model> {
        let _loading = lock(&self.0.catalog.loading);
        self.load_in_turn(name.as_ref())
    }

    /// Takes in a model that was loaded elsewhere. Submitting a request for it would do that too, but this
    /// fails at once if its weights exceed the limit or the cache's folder cannot be used.
    pub fn add(&self, model: &Model) -> Result<()> {
        self.shared().with_workshop(|workshop| workshop.open(model, None).map(drop))
    }

    /// Names a model that [`model`](Self::model) loads from `source` when it is first asked for. When
    /// another needs the room, the least recently used of these are unloaded.
    pub fn offer(&self, name: &str, source: impl Into<PathBuf>) {
        let mut offers = lock(&self.0.catalog.offers);
        if offers.iter().all(|offer| offer.name != name) {
            offers.push(Offer {
                name: name.into(),
                source: source.into(),
                loaded: Weak::new(),
                used: Instant::now(),
            });
        }
    }

    /// The model that was offered under `name`, if one was. This waits while it is loaded. A model that
    /// the caller still holds keeps its memory, so hold it no longer than a request.
    pub fn model(&self, name: &str) -> Result<Option<Model>> {
        let Some((source, loaded)) = self.touch(name) else { return Ok(None) };
        if loaded.is_some() {
            return Ok(loaded);
        }
        let _loading = lock(&self.0.catalog.loading);
        if let Some((_, Some(loaded_meanwhile))) = self.touch(name) {
            return Ok(Some(loaded_meanwhile));
        }
        let model = self.load_in_turn(&source)?;
        if let Some(offer) = lock(&self.0.catalog.offers).iter_mut().find(|offer| offer.name == name) {
            offer.loaded = Arc::downgrade(&model.0);
        }
        Ok(Some(model))
    }

    /// The names that have been offered, each with its model if that is loaded. This never waits for a load.
    pub fn models(&self) -> Vec<(String, Option<Model>)> {
        lock(&self.0.catalog.offers).iter().map(|offer| (offer.name.clone(), offer.model())).collect()
    }

    /// Notes a use of an offer, and returns its source and its model.
    fn touch(&self, name: &str) -> Option<(PathBuf, Option<Model>)> {
        let mut offers = lock(&self.0.catalog.offers);
        let offer = offers.iter_mut().find(|offer| offer.name == name)?;
        offer.used = Instant::now();
        Some((offer.source.clone(), offer.model()))
    }

    fn load_in_turn(&self, source: &Path) -> Result<Model> {
        let weights = Arc::new(Mutex::new(None));
        let (engine, reserved) = (self.clone(), weights.clone());
        let options = self.shared().options.load.clone().before_reading(move |bytes| {
            *lock(&reserved) = Some(engine.make_room(bytes)?);
            Ok(())
        });
        let model = Model::load(source, &options)?;
        let weights = lock(&weights).take();
        self.shared().with_workshop(|workshop| workshop.open(&model, weights).map(drop))?;
        Ok(model)
    }

    /// Reserves memory for weights. It unloads idle models, and if need be waits for busy ones.
    fn make_room(&self, bytes: u64) -> Result<Reservation> {
        let budget = &self.shared().budget;
        let mut weights = budget.lasting_reservation();
        let wanted = bytes.saturating_add(budget.limit() / WORKING_SHARE);
        let started = Instant::now();
        loop {
            let mut kept_bytes = 0;
            for model in self.loaded_offers() {
                if bytes > budget.limit() || budget.free() >= wanted {
                    break;
                }
                if self.shared().with_workshop(|workshop| workshop.close(&model)).is_none() {
                    kept_bytes += model.memory();
                }
            }
            match weights.resize_for("the model", bytes) {
                Ok(()) => return Ok(weights),
                Err(error) if !error.is_transient() && kept_bytes == 0 => return Err(error),
                Err(error) if started.elapsed() > MEMORY_PATIENCE => return Err(error.transient()),
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    /// The least recently used first.
    fn loaded_offers(&self) -> Vec<Model> {
        let offers = lock(&self.0.catalog.offers);
        let mut loaded: Vec<_> =
            offers.iter().filter_map(|offer| Some((offer.used, offer.model()?))).collect();
        loaded.sort_by_key(|(used, _)| *used);
        loaded.into_iter().map(|(_, model)| model).collect()
    }
}
