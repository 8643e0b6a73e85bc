//! The position encodings of a `config.json`. Version 5 of `transformers` moved the base and the scaling
//! into `rope_parameters`, and both forms are in use.

use crate::{
    Family, Rope,
    error::Result,
    rope::{Scaling, Stretch, yarn_magnitude},
    settings::Settings,
};

/// The model's encoding, and that of its windowed layers if they have their own.
pub(super) fn read(
    settings: &Settings,
    family: Family,
    head_size: usize,
    context: usize,
) -> Result<(Rope, Option<Rope>)> {
    let scaling = settings.section("rope_scaling")?;
    let parameters = settings.section("rope_parameters")?;
    let reader = Reader { settings, family, head_size, context };
    if !family.traits().gemma_layers {
        return Ok((reader.rope("rope_theta", parameters, scaling)?, None));
    }
    let parameters = parameters.unwrap_or_default();
    parameters.allow_only("rope_type", &[])?;
    let global = reader.rope("rope_theta", parameters.section("full_attention")?, scaling)?;
    let local = reader.rope("rope_local_base_freq", parameters.section("sliding_attention")?, None)?;
    Ok((global, Some(local)))
}

struct Reader<'a> {
    settings: &'a Settings,
    family: Family,
    head_size: usize,
    context: usize,
}

impl Reader<'_> {
    fn rope(&self, base_key: &str, parameters: Option<Settings>, scaling: Option<Settings>) -> Result<Rope> {
        let mut base = self.settings.number(base_key)?.unwrap_or(10_000.0);
        let mut share = self.rotated_share(self.settings)?.unwrap_or(1.0);
        for section in parameters.iter().chain(&scaling) {
            base = section.number("rope_theta")?.unwrap_or(base);
            share = self.rotated_share(section)?.unwrap_or(share);
        }
        let mut rope = Rope::plain((self.head_size as f64 * share) as usize, base as f32);
        rope.check(self.head_size)?;
        if let Some(section) = scaling.or(parameters) {
            self.scale(&mut rope, &section)?;
        }
        Ok(rope)
    }

    /// Only Qwen3.5 leaves part of each head unrotated. For the others `transformers` half follows the key.
    fn rotated_share(&self, section: &Settings) -> Result<Option<f64>> {
        if !matches!(self.family, Family::Qwen35 | Family::Qwen35Moe) {
            section.allow_only("partial_rotary_factor", &[1.into()])?;
        }
        section.number("partial_rotary_factor")
    }

    /// The sections that divide the frequencies among an image's axes are not read: for text, all the
    /// axes have the token's position.
    fn scale(&self, rope: &mut Rope, section: &Settings) -> Result<()> {
        let type_key = if section.text("rope_type")?.is_some() { "rope_type" } else { "type" };
        let number = |key| section.need(key, Settings::number);
        let trained = section.number("original_max_position_embeddings")?.unwrap_or(self.context as f64);
        let (factor, scaling) = match section.text(type_key)? {
            Some("default") => return Ok(()),
            // With no type, any other key would be an option that nothing reads.
            None => {
                let known = ["rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"];
                return section
                    .keys()
                    .filter(|key| !known.contains(key))
                    .try_for_each(|key| section.allow_only(key, &[]));
            }
            Some("linear") => (number("factor")?, Scaling::Linear),
            Some("llama3") => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                (number("factor")?, Scaling::Llama3 { trained, low, high })
            }
            Some("yarn") => {
                let factor = section.number("factor")?.unwrap_or(self.context as f64 / trained);
                let magnitude = match (section.number("mscale")?, section.number("mscale_all_dim")?) {
                    (Some(own), Some(all)) if own != 0.0 && all != 0.0 => {
                        yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                    }
                    _ => yarn_magnitude(factor, 1.0),
                };
                rope.magnitude = section.number("attention_factor")?.unwrap_or(magnitude) as f32;
                let scaling = Scaling::Yarn {
                    trained,
                    slow: section.number("beta_slow")?.unwrap_or(1.0),
                    fast: section.number("beta_fast")?.unwrap_or(32.0),
                    truncate: section.flag("truncate")?.unwrap_or(true),
                };
                (factor, scaling)
            }
            Some(_) => return Err(section.unsupported(type_key)),
        };
        rope.apply(Stretch { factor, scaling });
        Ok(())
    }
}
