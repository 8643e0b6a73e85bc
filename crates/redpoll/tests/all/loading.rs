//! Quantizing while loading, and what is refused.

use redpoll::{DType, ErrorKind, LoadOptions, Model, Output, Runner, Segment};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Tensor, Version, mean_kl};

use crate::support::{open, run};

fn types(model: &Model) -> Vec<DType> {
    let mut types: Vec<_> = model.info().weight_bytes.iter().map(|&(dtype, _)| dtype).collect();
    types.sort();
    types
}

#[test]
fn more_bits_on_load_give_less_error() {
    let reference = RwkvSpec { width: 256, hidden: 256, layers: 2, ..RwkvSpec::new(Version::V7) }.build();
    let (file, tokens) = (reference.file(), Rng::new(1).tokens(32, 256));
    let exact = reference.run(&tokens).logits;
    let kl = |dtype| {
        mean_kl(
            &exact,
            &run(&Model::open(&file, &LoadOptions::default().quant(dtype)).unwrap(), &tokens).logits,
        )
    };
    use DType::*;
    let mut worst_allowed = 0.1;
    for tier in [&[Q4_0, Q4_1, Q4_K][..], &[Q5_0, Q5_1, Q5_K], &[Q6_K], &[Q8_0], &[BF16], &[F16], &[F32]] {
        let kls: Vec<f64> = tier.iter().copied().map(kl).collect();
        assert!(kls.iter().all(|&kl| kl < worst_allowed), "{tier:?}: {kls:?} against {worst_allowed}");
        worst_allowed = kls.into_iter().fold(f64::MAX, f64::min);
    }
}

#[test]
fn the_head_keeps_six_bits_and_odd_rows_keep_more() {
    use DType::*;
    let quantized = |spec: LlamaSpec, dtype| {
        types(&Model::open(spec.build().folder(), &LoadOptions::default().quant(dtype)).unwrap())
    };
    let tied = LlamaSpec { tied: true, ..LlamaSpec::default() };
    assert_eq!(quantized(LlamaSpec { width: 256, ..tied }, Q4_0), [F32, Q4_0, Q6_K]);
    assert_eq!(quantized(tied, Q4_0), [F32, Q4_0, Q8_0]);
    assert_eq!(quantized(tied, Q4_K), [F32, Q5_0, Q8_0]);
    assert_eq!(quantized(LlamaSpec { width: 50, hidden: 50, head_size: 10, ..tied }, Q4_0), [F32]);
}

#[test]
fn quantized_matrices_are_not_rounded_again_into_a_larger_type() {
    let file = RwkvSpec { dtype: DType::Q4_0, ..RwkvSpec::new(Version::V4) }.build().file();
    let model = Model::open(&file, &LoadOptions::default().quant(DType::Q5_1)).unwrap();
    assert!(types(&model).contains(&DType::Q4_0) && !types(&model).contains(&DType::Q5_1));
}

#[test]
fn any_tensor_that_is_missing_misshapen_or_unknown_is_named() {
    for version in Version::ALL {
        let whole = RwkvSpec { layers: 2, ..RwkvSpec::new(version) }.build();
        for name in whole.tensors.keys().filter(|name| !name.starts_with("blocks.0.")) {
            let mut broken = whole.clone();
            broken.tensors.insert(name.clone(), Tensor::new(&[3, 5], DType::F32, &[0.5; 15]));
            if name != "emb.weight" {
                let message = Model::open(broken.file(), &LoadOptions::default()).unwrap_err().to_string();
                assert!(message.contains(name), "{version:?}: {message}");
                broken.tensors.remove(name);
                if name != "blocks.1.ln1.weight" {
                    let message =
                        Model::open(broken.file(), &LoadOptions::default()).unwrap_err().to_string();
                    assert!(message.contains(name) && message.contains("missing"), "{version:?}: {message}");
                }
            }
        }
        let mut variant = whole;
        variant.tensors.insert("blocks.1.att.novel".into(), Tensor::new(&[2], DType::F32, &[0.0; 2]));
        let file = variant.file();
        let error = Model::open(&file, &LoadOptions::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(
            error.to_string().contains("blocks.1.att.novel")
                && error.to_string().contains(file.to_str().unwrap())
        );
    }
}

#[test]
fn a_refused_call_changes_no_state() {
    let folder = LlamaSpec { context: 70, ..LlamaSpec::default() }.build().folder();
    let (model, twin) = (open(&folder), open(&folder));
    let (mut runner, mut good) = (Runner::new(&model, 1), model.new_state().unwrap());
    let cases: [(&Model, &[u32], ErrorKind, &str); 4] = [
        (&model, &[1; 71], ErrorKind::ContextFull, "71 tokens do not fit in the model's context of 70"),
        (&model, &[1, 258], ErrorKind::InvalidArgument, "token 258"),
        (&model, &[], ErrorKind::InvalidArgument, "no tokens"),
        (&twin, &[1], ErrorKind::InvalidArgument, "another model"),
    ];
    for (owner, tokens, kind, words) in cases {
        let mut bad = owner.new_state().unwrap();
        let segments = &mut [
            Segment::new(&mut good, &[1], Output::Nothing),
            Segment::new(&mut bad, tokens, Output::Nothing),
        ];
        let error = runner.forward(segments).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        assert_eq!(good.position(), 0);
    }
    assert!(runner.eval(&mut good, &[1; 70]).is_ok());
}
