//! `redpoll bench`.

use std::{
    io::{self, Write},
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::value_parser;
use redpoll::{Model, Output, Runner, Segment, State, bench};
use serde_json::{Value, json};

use crate::model::{Loaded, ModelArgs, gpu_use};

/// Time reading a prompt and generating, on made-up tokens
///
/// MODEL may also be random:rwkv7-SIZE, for random weights in a released shape: 0.1b, 0.4b, 1.5b,
/// 2.9b or 7.2b. With -sparse after that, about 87% of its feed-forward activations are zero.
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Bench {
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens of each sequence's prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=1 << 20))]
    prompt: u32,
    /// Tokens to generate for each sequence, after its prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=1 << 20))]
    generate: u32,
    /// Sequences that run together; their speeds are summed
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    batch: u32,
    /// Runs to take the medians of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    repeat: u32,
    /// Also measure the machine's memory bandwidth and arithmetic, which takes 1 GiB, and report
    /// the share reached of each; for a model on a GPU, that GPU's bandwidth
    #[arg(long)]
    limits: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let model = match self.model.model.to_str().and_then(|name| name.strip_prefix("random:")) {
            Some(name) => bench::random_model(name, &self.model.options())?,
            None => Loaded::new(&self.model.model, &self.model.budgeted(self.model.options())?)?.model,
        };
        let is_split = model.info().gpu.is_some() && !model.info().gpu_head;
        ensure!(
            !(self.limits && is_split),
            "--limits needs the whole model on one device: use --gpu-layers all"
        );
        let mut runner = Runner::new(&model, self.model.threads);
        runner.eval(&mut model.new_state()?, &[0])?;
        let first_token_s = start.elapsed().as_secs_f64();

        let mut states = (0..self.batch).map(|_| model.new_state()).collect::<Result<Vec<_>, _>>()?;
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for _ in 0..self.repeat {
            states.iter_mut().for_each(State::reset);
            prefill.push(speed(&mut runner, &mut states, 1, self.prompt as usize)?);
            decode.push(speed(&mut runner, &mut states, self.generate as usize, 1)?);
        }
        let (prefill, decode) = (median(prefill), median(decode));

        let info = model.info();
        let mut report = Report {
            object: json!({
                "prefill_tok_s": prefill,
                "decode_tok_s": decode,
                "first_token_s": first_token_s,
                "prompt": self.prompt,
                "generate": self.generate,
                "batch": self.batch,
                "threads": runner.threads(),
                "kernels": info.kernels,
                "gpu": info.gpu,
                "gpu_layers": info.gpu_layers,
            }),
            lines: vec![format!("kernels      {}, {} threads", info.kernels, runner.threads())],
        };
        report.lines.extend(gpu_use(info).map(|text| format!("gpu          {text}")));
        report.lines.extend([
            format!("first token  {first_token_s:.2} s"),
            format!("prefill      {prefill:.1} tokens/s"),
            format!("decode       {decode:.1} tokens/s"),
        ]);
        // A step reads the matrices once, however many sequences it has.
        let decode_bytes = decode / f64::from(self.batch) * bench::cost(&model).bytes as f64;
        report.object["decode_gb_s"] = json!(decode_bytes / 1e9);
        if info.gpu.is_none() {
            self.add_shares(&mut report, &mut runner, &mut states)?;
        }
        match (self.limits, &info.gpu) {
            (false, _) => {}
            (true, None) => report.add_cpu_limits(&mut runner, prefill, decode_bytes)?,
            (true, Some(_)) => report.add_gpu_limits(&model, decode_bytes)?,
        }
        let text = if self.json { report.object.to_string() } else { report.lines.join("\n") };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    fn add_shares(
        &self,
        Report { object, lines }: &mut Report,
        runner: &mut Runner,
        states: &mut [State],
    ) -> Result<()> {
        // Counting costs a little time, so it has a run of its own.
        states.iter_mut().for_each(State::reset);
        let steps = self.generate.min(8);
        let (counted, tally) = bench::tally(runner, |runner| speed(runner, states, steps as usize, 1));
        let serial_share = 1.0 - tally.shared_time.as_secs_f64() * counted? / f64::from(steps * self.batch);
        object["decode_serial_share"] = json!(serial_share);
        lines.push(format!("serial       {:.1}% of decoding", 100.0 * serial_share));
        if let Some(share) = tally.zero_share {
            object["ffn_zero_share"] = json!(share);
            lines.push(format!("zeros        {:.1}% of feed-forward activations", 100.0 * share));
        }
        Ok(())
    }
}

/// The same figures as a JSON object and as lines.
struct Report {
    object: Value,
    lines: Vec<String>,
}

impl Report {
    /// Both are in bytes a second.
    fn add_bandwidth(&mut self, decode: f64, limit: f64) {
        self.object["bandwidth_gb_s"] = json!(limit / 1e9);
        self.object["decode_bandwidth_share"] = json!(decode / limit);
        self.lines.push(format!(
            "memory       {:.1} GB/s; decode reads {:.0}% of that",
            limit / 1e9,
            100.0 * decode / limit
        ));
    }

    fn add_cpu_limits(&mut self, runner: &mut Runner, prefill: f64, decode_bytes: f64) -> Result<()> {
        let (limits, cost) = (bench::measure_limits(runner)?, bench::cost(runner.model()));
        self.add_bandwidth(decode_bytes, limits.bandwidth);
        let ideal_s =
            cost.int_products as f64 / limits.int_rate + cost.float_products as f64 / limits.float_rate;
        let (int_peak, float_peak) = (limits.int_rate / 1e9, limits.float_rate / 1e9);
        self.object["int8_peak_gmac_s"] = json!(int_peak);
        self.object["f32_peak_gmac_s"] = json!(float_peak);
        self.object["prefill_peak_share"] = json!(prefill * ideal_s);
        self.lines.push(format!(
            "arithmetic   {int_peak:.0} G int8 or {float_peak:.0} G f32 multiply-adds/s; prefill reaches {:.0}% of that",
            100.0 * prefill * ideal_s
        ));
        Ok(())
    }

    fn add_gpu_limits(&mut self, model: &Model, decode_bytes: f64) -> Result<()> {
        if let Some(limit) = bench::measure_gpu_bandwidth(model)? {
            self.add_bandwidth(decode_bytes, limit);
        }
        Ok(())
    }
}

/// Tokens a second over `calls` calls, each of which gives every state `len` tokens and takes its logits.
fn speed(runner: &mut Runner, states: &mut [State], calls: usize, len: usize) -> Result<f64> {
    let vocab = runner.model().info().vocab_size;
    let count = calls * states.len() * len;
    // A prime step visits the whole vocabulary.
    let tokens: Vec<u32> = (0..count).map(|index| ((7919 * index + 13) % vocab) as u32).collect();
    let start = Instant::now();
    for tokens in tokens.chunks(states.len() * len) {
        let inputs = states.iter_mut().zip(tokens.chunks(len));
        runner.forward(
            &mut inputs
                .map(|(state, tokens)| Segment::new(state, tokens, Output::LastLogits))
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
