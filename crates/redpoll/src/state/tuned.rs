//! Tuned initial states for a model that is already loaded.

use std::path::Path;

use super::State;
use crate::{Error, ErrorKind, Model, Result};

impl State {
    /// Reads a tuned RWKV state from a `.pth` or `.st` file, for
    /// [`initial_state`](crate::GenerateOptions::initial_state). It gives the same results as
    /// [`tuned_state`](crate::LoadOptions::tuned_state), but one model can have any number of them.
    pub fn load_tuned(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let flat = model.0.network.blueprint.read_tuned_state(path)?;
        if !flat.iter().all(|value| value.is_finite()) {
            return Err(Error::new(
                ErrorKind::BadFile,
                format!("{}: a value is NaN or infinite", path.display()),
            ));
        }
        let mut state = model.new_state()?;
        state.import_flat(&flat)?;
        Ok(state)
    }
}
