//! Tables that translate between a container's tensor names and the canonical ones.

use crate::{
    Tensors,
    error::{Result, error},
    tensor::layer_field,
};

/// A stored name and a canonical one. A pair also stands for its `.weight` and `.bias`.
pub(crate) type Pair = (&'static str, &'static str);

/// The first pair that fits a name translates it.
pub(crate) struct Names<'a> {
    pub model: &'a [Pair],
    /// What stands before a layer's number.
    pub layer_prefix: Pair,
    pub layer: &'a [Pair],
}

impl Names<'_> {
    /// A name that is not in the table stays as it is.
    pub fn canonical(&self, name: &str) -> String {
        self.translate(name, |pair| pair).unwrap_or_else(|| name.to_owned())
    }

    /// Canonical `tensors` under GGUF's names.
    pub fn stored(&self, tensors: Tensors) -> Result<Tensors> {
        let renamed = tensors.into_iter().map(|(name, tensor)| {
            let stored = self.translate(&name, |(stored, canonical)| (canonical, stored));
            let no_place = || error!(Unsupported, "GGUF has no place for it").in_tensor(&name);
            Ok((stored.ok_or_else(no_place)?, tensor))
        });
        renamed.collect()
    }

    fn translate(&self, name: &str, direct: fn(Pair) -> Pair) -> Option<String> {
        let look_up = |name: &str, pairs: &[Pair]| {
            pairs.iter().map(|&pair| direct(pair)).find_map(|(from, to)| {
                let suffix =
                    name.strip_prefix(from).filter(|suffix| matches!(*suffix, "" | ".weight" | ".bias"))?;
                Some(format!("{to}{suffix}"))
            })
        };
        look_up(name, self.model).or_else(|| {
            let (from, to) = direct(self.layer_prefix);
            let (layer, field) = layer_field(name, from)?;
            Some(format!("{to}{layer}.{}", look_up(field, self.layer)?))
        })
    }
}
