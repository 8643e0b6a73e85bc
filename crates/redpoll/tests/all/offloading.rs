//! Whole models on a GPU, against the f64 references and the CPU.

use std::{env, fs};

use redpoll::{
    CacheOptions, DType, ErrorKind, LoadOptions, Model, Output, Request, Runner, Scheduler, Segment, State,
    adapters,
    bench::{check_gpu, offload_to},
};
use redpoll_gpu::{Device, DeviceOptions};
use redpoll_testkit::{
    self as kit, LlamaSpec, Recorded, Rng, RwkvSpec, Version, fixtures, mean_kl, relative_error, skip,
};
use tempfile::TempDir;

use crate::{
    support::{bits, open, run, worst_error},
    text_support::{assert_same, complete, finish_all, letters},
};

const ALL: usize = usize::MAX;
const LIMIT: f64 = 1e-3;

fn device() -> Option<Device> {
    let device = Device::open(adapter().as_deref(), true).unwrap();
    if device.is_none() {
        skip("there is no GPU, not even a software one");
    }
    device
}

/// A device that no other test shares.
fn private(options: DeviceOptions) -> Option<Device> {
    device().and(Device::open_private(adapter().as_deref(), true, options).unwrap())
}

/// The one that `REDPOLL_GPU` names.
fn adapter() -> Option<String> {
    match env::var("REDPOLL_GPU").ok()? {
        name if name == "software" => {
            adapters().into_iter().find(|adapter| adapter.is_software).map(|adapter| adapter.name)
        }
        name => Some(name),
    }
}

fn on(device: &Device, model: &Model, layers: usize) -> Model {
    offload_to(model, device, layers).unwrap()
}

/// An RWKV and a Llama of three layers each. Their files are gone by the time that they are offloaded.
fn models() -> [Model; 2] {
    let folder = LlamaSpec { layers: 3, context: 512, ..LlamaSpec::default() }.build().folder();
    let llama = Model::open(&folder, &LoadOptions::default().exact_cache(true)).unwrap();
    llama.tokenizer().unwrap();
    [open(RwkvSpec::new(Version::V7).build().file()), llama]
}

fn eval(model: &Model, state: &mut State, tokens: &[u32]) -> Vec<f32> {
    Runner::new(model, 1).eval(state, tokens).unwrap().to_vec()
}

#[track_caller]
fn assert_close(expected: &[f32], actual: &[f32]) {
    let error = relative_error(expected, actual);
    assert!(error < LIMIT, "{error:e}");
}

/// The worst error over every split, from one layer on the GPU to all and the head.
fn worst_of_splits(device: &Device, model: &Model, expected: &kit::Output) -> f64 {
    let layers = model.info().layers;
    let errors = (1..=layers + 1).filter(|&count| count < 3 || count + 1 >= layers).map(|count| {
        let split = on(device, model, count);
        assert_eq!((split.info().gpu_layers, split.info().gpu_head), (count.min(layers), count > layers));
        let error = worst_error(expected, &run(&split, &expected.tokens));
        assert!(error < LIMIT, "{:?}: {error:e}", split.info());
        error
    });
    errors.fold(0.0, f64::max)
}

#[test]
fn every_rwkv_version_matches_at_every_split() {
    let (Some(device), tokens) = (device(), Rng::new(1).tokens(7, 256)) else { return };
    for version in Version::ALL {
        for (width, head_size, dtype) in [(128, 64, DType::F32), (60, 20, DType::F16)] {
            let reference = RwkvSpec { width, head_size, dtype, ..RwkvSpec::new(version) }.build();
            let error = worst_of_splits(&device, &open(reference.file()), &reference.run(&tokens));
            println!("{version:?} {dtype}: {error:.1e}");
        }
    }
}

#[test]
fn llama_variants_match_at_every_split() {
    let (Some(device), tokens) = (device(), Rng::new(2).tokens(27, 258)) else { return };
    let base = LlamaSpec::default();
    let tied = LlamaSpec { tied: true, kv_heads: 1, dtype: DType::BF16, ..base };
    for spec in [base, tied, LlamaSpec { head_size: 42, attention_bias: true, mlp_bias: true, ..base }] {
        let reference = spec.build();
        let model = Model::open(reference.folder(), &LoadOptions::default().exact_cache(true)).unwrap();
        println!("Llama: {:.1e}", worst_of_splits(&device, &model, &reference.run(&tokens)));
        let half = open(reference.folder());
        // The limit of the CPU's cache in f16.
        assert!(worst_error(&reference.run(&tokens), &run(&on(&device, &half, ALL), &tokens)) < 2e-3);
    }
}

#[test]
fn checkpoints_match_the_rwkv_package() {
    let (Some(device), Some(fixtures)) = (device(), fixtures()) else { return };
    for name in ["v4", "v5", "v6", "v6-tuned", "v7", "v7a"] {
        let path = fixtures.join(format!("pth/rwkv-{name}.pth"));
        println!("{name}: {:.1e}", worst_of_splits(&device, &open(&path), &kit::Output::expected(&path)));
    }
}

#[test]
fn quantized_models_are_as_close_as_8_bit_activations_allow() {
    let (Some(device), tokens) = (device(), Rng::new(3).tokens(26, 256)) else { return };
    for &dtype in DType::NAMED.iter().filter(|dtype| dtype.is_quantized()) {
        let spec =
            RwkvSpec { width: 256, hidden: 256, head_size: 64, layers: 2, ..RwkvSpec::new(Version::V7) };
        let reference = RwkvSpec { dtype, embedding_dtype: dtype, ..spec }.build();
        let (model, exact) = (on(&device, &open(reference.file()), ALL), reference.run(&tokens));
        let allowed = mean_kl(&exact.logits, &reference.with_8_bit_activations().run(&tokens).logits);
        let ours = mean_kl(&exact.logits, &run(&model, &tokens).logits);
        assert!(ours < 1.5 * allowed, "{dtype}: {ours:e} against {allowed:e}");
    }
}

#[test]
fn rotated_types_are_widened_with_their_balances() {
    let (Some(device), tokens) = (device(), Rng::new(3).tokens(26, 256)) else { return };
    let folder = LlamaSpec { hidden: 128, tied: true, ..LlamaSpec::default() }.build().folder();
    let options = LoadOptions::default().quant(DType::R4).calibrate_on(crate::calibration::TEXT);
    let model = Model::open(&folder, &options).unwrap();
    let on_cpu = run(&model, &tokens).logits;
    let rounding = mean_kl(&run(&open(&folder), &tokens).logits, &on_cpu);
    let widening = mean_kl(&on_cpu, &run(&on(&device, &model, ALL), &tokens).logits);
    assert!(widening < rounding / 10.0, "{widening:e} against {rounding:e}");
}

#[test]
fn a_batch_of_several_steps_gives_every_kind_of_output() {
    let Some(device) = device() else { return };
    let work = [
        (1, Output::LastLogits),
        (200, Output::Nothing),
        (70, Output::AllLogits),
        (3, Output::AllHidden),
        (1, Output::LastHidden),
    ];
    let work = work.map(|(len, output)| (Rng::new(len as u64).tokens(len, 256), output));
    let outputs_of = |model: &Model| {
        let (mut runner, mut states) =
            (Runner::new(model, 2), work.each_ref().map(|_| model.new_state().unwrap()));
        let segments = states
            .iter_mut()
            .zip(&work)
            .map(|(state, (tokens, output))| Segment::new(state, tokens, *output));
        let outputs = runner.forward(&mut segments.collect::<Vec<_>>()).unwrap();
        let mut values: Vec<_> = [0, 2, 3, 4].map(|index| outputs.get(index).to_vec()).into();
        let mut segments = states.each_mut().map(|state| Segment::new(state, &[7], Output::LastLogits));
        let outputs = runner.forward(&mut segments).unwrap();
        values.extend((0..work.len()).map(|index| outputs.get(index).to_vec()));
        values
    };
    for (model, layers) in models().iter().zip([ALL, 1]) {
        let actual = outputs_of(&on(&device, model, layers));
        outputs_of(model).iter().zip(&actual).for_each(|(expected, actual)| assert_close(expected, actual));
    }
}

#[test]
fn a_state_moves_between_placements_and_through_files() {
    let (Some(device), tokens) = (device(), Rng::new(4).tokens(70, 256)) else { return };
    let folder = TempDir::new().unwrap();
    for cpu in models() {
        let (one, mut expected) = (on(&device, &cpu, 1), cpu.new_state().unwrap());
        let (all, mut state) = (on(&device, &one, ALL), one.new_state().unwrap());
        let placements = [&one, &all, &all, &cpu, &all, &one, &one];
        for (index, (tokens, model)) in tokens.chunks(10).zip(placements).enumerate() {
            assert_close(&eval(&cpu, &mut expected, tokens), &eval(model, &mut state, tokens));
            if index % 2 == 1 {
                state.save(folder.path().join("state")).unwrap();
                state = State::load(&all, folder.path().join("state")).unwrap();
            }
        }
        state.reset();
        assert_close(&eval(&cpu, &mut cpu.new_state().unwrap(), &[1]), &eval(&one, &mut state, &[1]));
    }
}

#[test]
fn forks_go_their_own_ways() {
    let Some(device) = device() else { return };
    for cpu in models() {
        let model = on(&device, &cpu, 2);
        let mut parent = model.new_state().unwrap();
        eval(&model, &mut parent, &[1, 2, 3]);
        let mut child = parent.clone();
        for (state, next) in [(&mut child, 4), (&mut parent, 5)] {
            eval(&model, state, &[next]);
        }
        for (state, next) in [(&mut child, 4), (&mut parent, 5)] {
            assert_close(
                &eval(&cpu, &mut cpu.new_state().unwrap(), &[1, 2, 3, next, 6]),
                &eval(&model, state, &[6]),
            );
        }
    }
}

#[test]
fn offloading_leaves_the_model_as_it_was_and_never_moves_back() {
    let (Some(device), [model, _]) = (device(), models()) else { return };
    let before = run(&model, &[1, 2, 3]);
    let two = on(&device, &model, 2);
    assert_eq!((model.info().gpu_layers, &model.info().gpu), (0, &None));
    assert_eq!(bits(run(&model, &[1, 2, 3]).last()), bits(before.last()));
    drop(model);
    let counts = [0, 1, 3].map(|layers| two.offload(layers).unwrap().info().gpu_layers);
    assert_eq!((counts, two.info().gpu_layers), ([2, 2, 3], 2));
    assert_close(before.last(), run(&two.offload(ALL).unwrap(), &[1, 2, 3]).last());
}

#[test]
fn the_prefix_cache_serves_a_gpu_from_memory_and_from_its_folder() {
    let (Some(device), folder) = (device(), TempDir::new().unwrap()) else { return };
    let prompt = Rng::new(5).tokens(80, 256);
    for cpu in models() {
        let (model, options) = (on(&device, &cpu, 2), letters(&cpu, 4).temperature(0.0));
        let cache = CacheOptions::default().folder(folder.path());
        let mut scheduler = Scheduler::new(&model, 1).cache(&cache).unwrap();
        let first = complete(&mut scheduler, prompt.clone(), &options);
        let longer = [&prompt[..], &first.tokens, &[9]].concat();
        let expected = cpu.generate(longer.clone(), &options).unwrap();
        for _ in 0..2 {
            let hit = complete(&mut scheduler, longer.clone(), &options);
            assert!(hit.cached_tokens >= prompt.len() && hit.tokens == expected.tokens, "{hit:?}");
            assert!((hit.logprobs[0].chosen - expected.logprobs[0].chosen).abs() < 1e-3);
            drop(scheduler);
            scheduler = Scheduler::new(&model, 1).cache(&cache).unwrap();
        }
        // The CPU promises the same bits on a hit, so it takes no entry that a GPU computed.
        let mut scheduler = Scheduler::new(&cpu, 1).cache(&cache).unwrap();
        assert!(fs::read_dir(&folder).unwrap().count() > 0);
        assert_eq!(complete(&mut scheduler, longer, &options).cached_tokens, 0);
    }
}

#[test]
fn a_decoding_step_is_one_submission_and_creates_nothing() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    for (cpu, layers) in models().iter().flat_map(|model| [(model, 2), (model, ALL)]) {
        let model = on(&device, cpu, layers);
        let (mut runner, mut states) = (Runner::new(&model, 1), [(); 3].map(|()| model.new_state().unwrap()));
        let mut decode = |steps| {
            for _ in 0..steps {
                let mut segments =
                    states.each_mut().map(|state| Segment::new(state, &[1], Output::LastLogits));
                runner.forward(&mut segments).unwrap();
            }
            device.counts()
        };
        let (before, after) = (decode(3), decode(4));
        assert_eq!(
            (after.submissions, after.buffers, after.pipelines),
            (before.submissions + 4, before.buffers, before.pipelines)
        );
    }
}

#[test]
fn a_failed_offload_says_what_fits_and_gives_its_memory_back() {
    let Some(device) = private(DeviceOptions { memory: Some(28 << 20), ..Default::default() }) else {
        return;
    };
    let spec = RwkvSpec { width: 256, hidden: 1024, head_size: 64, layers: 8, ..RwkvSpec::new(Version::V7) };
    let (model, tokens) = (open(spec.build().file()), Rng::new(6).tokens(256, 256));
    let error = offload_to(&model, &device, ALL).unwrap_err();
    let fitting =
        (1..8).find(|count| error.to_string().contains(&format!("{count} of the model's 8 layers")));
    assert!(error.kind() == ErrorKind::Device && fitting.is_some(), "{error}");
    let split = on(&device, &model, fitting.unwrap());
    assert_close(run(&model, &tokens).last(), run(&split, &tokens).last());
}

#[test]
fn a_lost_device_is_an_error_everywhere() {
    let folder = TempDir::new().unwrap();
    for cpu in models() {
        let Some(device) = private(DeviceOptions::default()) else { return };
        let model = on(&device, &cpu, 2);
        let (mut runner, mut state) = (Runner::new(&model, 1), model.new_state().unwrap());
        runner.eval(&mut state, &[1, 2]).unwrap();
        check_gpu(&model).unwrap();
        device.lose();
        let errors = [
            check_gpu(&model).unwrap_err(),
            runner.eval(&mut state, &[3]).unwrap_err(),
            Runner::new(&cpu, 1).eval(&mut state, &[3]).unwrap_err(),
            state.save(folder.path().join("state")).unwrap_err(),
            model.generate("a", &letters(&cpu, 2)).unwrap_err(),
            model.offload(ALL).unwrap_err(),
        ];
        for error in errors {
            assert!(error.kind() == ErrorKind::Device && error.to_string().contains("lost"), "{error}");
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
        state.reset();
        assert_eq!(eval(&cpu, &mut state, &[1]), run(&cpu, &[1]).last());
    }
}

#[test]
fn a_request_that_finds_no_memory_fails_alone() {
    for cpu in models() {
        let Some(device) = private(DeviceOptions { memory: Some(32 << 20), ..Default::default() }) else {
            return;
        };
        let (model, options) = (on(&device, &cpu, ALL), letters(&cpu, 5));
        let mut scheduler = Scheduler::new(&model, 1);
        let expected = complete(&mut scheduler, "a", &options);
        let first = scheduler.submit(Request::new(&model, "a", &options).unwrap());
        (0..2).for_each(|_| scheduler.step(|_, _| {}));
        let _the_rest: Vec<_> = std::iter::from_fn(|| device.reserve(8 << 10).ok()).collect();
        let second = scheduler.submit(Request::new(&model, "a prompt that is longer", &options).unwrap());
        let results = finish_all(&mut scheduler);
        assert_same(results[&first].as_ref().unwrap(), &expected);
        assert!(results[&second].as_ref().unwrap_err().to_string().contains("out of memory"));
    }
}

#[test]
fn every_kind_of_layer_agrees_with_the_cpu_as_its_state_moves() {
    let Some(device) = device() else { return };
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("state");
    let tokens = Rng::new(7).tokens(280, 48);
    for name in ["smollm3", "gemma3", "lfm2", "qwen3.5"] {
        let cpu =
            Model::open(Recorded::named(name).folder(), &LoadOptions::default().exact_cache(true)).unwrap();
        let [split, whole] = [2, ALL].map(|layers| on(&device, &cpu, layers));
        assert_eq!(whole.info().gpu_layers, cpu.info().layers);
        let [mut expected, mut state] = [(); 2].map(|()| cpu.new_state().unwrap());
        // Windows move on by more than a page on each device.
        for (model, part) in
            [(&cpu, 0..70), (&whole, 70..150), (&whole, 150..230), (&split, 230..270), (&cpu, 270..275)]
        {
            assert_close(
                &eval(&cpu, &mut expected, &tokens[part.clone()]),
                &eval(model, &mut state, &tokens[part]),
            );
            state.save(&path).unwrap();
            let wanted = eval(&cpu, &mut expected.clone(), &[1]);
            assert_close(&wanted, &eval(model, &mut state.clone(), &[1]));
            assert_close(&wanted, &eval(&cpu, &mut State::load(&cpu, &path).unwrap(), &[1]));
        }
    }
}

#[test]
fn layers_with_experts_stay_on_the_cpu() {
    let Some(device) = device() else { return };
    let cpu = open(Recorded::named("qwen3-moe").folder());
    let model = on(&device, &cpu, ALL);
    assert!(model.info().gpu.is_none() && model.info().gpu_layers == 0 && !model.info().gpu_head);
    assert_eq!(bits(run(&model, &[1, 2]).last()), bits(run(&cpu, &[1, 2]).last()));
}
