//! Tuned initial states for a model that is already loaded.

use std::path::Path;

use redpoll_formats::{RwkvVersion, read_tuned_state};

use super::State;
use crate::{Error, ErrorKind, Model, Result};

impl State {
    /// Reads a tuned RWKV state from a `.pth` or `.st` file, for
    /// [`initial_state`](crate::GenerateOptions::initial_state). It gives the same results as
    /// [`tuned_state`](crate::LoadOptions::tuned_state), but one model can have any number of them.
    pub fn load_tuned(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let (info, path) = (model.info(), path.as_ref());
        let version = match info.architecture {
            "rwkv5.1" => RwkvVersion::V5_1,
            "rwkv5.2" => RwkvVersion::V5_2,
            "rwkv6" => RwkvVersion::V6,
            "rwkv7" | "rwkv7a" => RwkvVersion::V7,
            other => {
                return Err(Error::new(ErrorKind::Unsupported, format!("{other} cannot take a tuned state")));
            }
        };
        let (head_size, mut flat) = (info.width / info.heads, Vec::new());
        for layer in read_tuned_state(path, version, info.layers, [info.heads, head_size, head_size])? {
            // The two token shifts are not tuned.
            flat.resize(flat.len() + 2 * info.width, 0.0);
            flat.extend(layer.to_f32()?);
        }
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
