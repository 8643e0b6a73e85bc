//! The vector arithmetic of the references.

pub fn widen(x: &[impl Copy + Into<f64>]) -> Vec<f64> {
    x.iter().map(|&x| x.into()).collect()
}

pub fn narrow(x: &[f64]) -> Vec<f32> {
    x.iter().map(|&x| x as f32).collect()
}

pub fn map(x: &[f64], f: impl Fn(f64) -> f64) -> Vec<f64> {
    x.iter().map(|&x| f(x)).collect()
}

pub fn zip(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    assert_eq!(a.len(), b.len(), "lengths");
    a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
}

pub fn add(a: &[f64], b: &[f64]) -> Vec<f64> {
    zip(a, b, |a, b| a + b)
}

pub fn mul(a: &[f64], b: &[f64]) -> Vec<f64> {
    zip(a, b, |a, b| a * b)
}

pub fn dot(a: &[impl Copy + Into<f64>], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len(), "lengths");
    a.iter().zip(b).map(|(&a, b)| a.into() * b).sum()
}

/// `from` where `share` is 0 and `to` where it is 1.
pub fn lerp(from: &[f64], to: &[f64], share: &[f64]) -> Vec<f64> {
    add(from, &mul(share, &zip(to, from, |to, from| to - from)))
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// `x` over its root mean square.
pub fn unit_rms(x: &[f64], eps: f64) -> Vec<f64> {
    let rms = (dot(x, x) / x.len() as f64 + eps).sqrt();
    map(x, |x| x / rms)
}

/// `x` with mean 0 and biased variance 1.
pub fn standardize(x: &[f64], eps: f64) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    unit_rms(&map(x, |x| x - mean), eps)
}

/// Rounds every 32 values to multiples of their largest magnitude over 127.
pub fn round_to_8_bits(x: &[f64]) -> Vec<f64> {
    let round = |block: &[f64]| {
        let step = block.iter().fold(0.0, |top, x| x.abs().max(top)) / 127.0;
        map(block, |x| if step == 0.0 { 0.0 } else { (x / step).round() * step })
    };
    x.chunks(32).flat_map(round).collect()
}
