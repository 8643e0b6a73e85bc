// The activation functions, numbered by `activation_number` in linear.rs.

// Arguments are clamped, because drivers turn an overflowing exponential into NaN.
fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    return 1.0 / (1.0 + exp(min(-x, vec4(87.0))));
}

// With formula 7.1.26 of Abramowitz and Stegun for erfc.
fn gelu(x: vec4<f32>) -> vec4<f32> {
    let z = min(abs(x), vec4(13.0)) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.4531521 + t * 1.0614054))));
    return max(x, vec4(0.0)) - 0.70710678 * z * series * exp(-z * z);
}

fn gelu_tanh(x: vec4<f32>) -> vec4<f32> {
    let bounded = clamp(x, vec4(-20.0), vec4(20.0));
    return max(x, vec4(-20.0)) * sigmoid(1.5957692 * (bounded + 0.044715 * bounded * bounded * bounded));
}

fn activate(activation: u32, x: vec4<f32>) -> vec4<f32> {
    switch activation {
        case 1u: { return tanh(clamp(x, vec4(-15.0), vec4(15.0))); }
        case 2u: { return sigmoid(x); }
        case 3u: { return x * sigmoid(x); }
        case 4u: { return max(x, vec4(0.0)) * max(x, vec4(0.0)); }
        case 5u: { return exp(-exp(min(x, vec4(10.0)))); }
        case 6u: { return exp(-0.606531 * sigmoid(x)); }
        case 7u: { return gelu(x); }
        case 8u: { return gelu_tanh(x); }
        default: { return x; }
    }
}
