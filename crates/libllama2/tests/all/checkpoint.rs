//! Writes llama2.c's files, with random weights.

const WIDTH: usize = 64;
const LAYERS: usize = 3;
const HEADS: usize = 8;
const KV_HEADS: usize = 4;
const HEAD_SIZE: usize = WIDTH / HEADS;
const CONTEXT: usize = 128;
/// Values to a scale in version 2.
const GROUP: usize = 32;

/// NumPy's `RandomState(0)`, from which the models behind the recorded texts were drawn: a Mersenne
/// Twister, and Marsaglia's polar method.
struct RandomState {
    words: [u32; 624],
    next: usize,
    spare: Option<f64>,
}

impl RandomState {
    fn new() -> Self {
        let mut words = [0u32; 624];
        for i in 1..624 {
            words[i] =
                (words[i - 1] ^ (words[i - 1] >> 30)).wrapping_mul(1_812_433_253).wrapping_add(i as u32);
        }
        Self { words, next: 0, spare: None }
    }

    fn word(&mut self) -> u32 {
        let at = |offset| self.words[(self.next + offset) % 624];
        let joined = (at(0) & 0x8000_0000) | (at(1) & 0x7fff_ffff);
        let mut word = at(397) ^ (joined >> 1) ^ ((joined & 1) * 0x9908_b0df);
        self.words[self.next] = word;
        self.next = (self.next + 1) % 624;
        word ^= word >> 11;
        word ^= (word << 7) & 0x9d2c_5680;
        word ^= (word << 15) & 0xefc6_0000;
        word ^ (word >> 18)
    }

    fn uniform(&mut self) -> f64 {
        (f64::from(self.word() >> 5) * 67_108_864.0 + f64::from(self.word() >> 6)) / 9_007_199_254_740_992.0
    }

    fn normal(&mut self) -> f64 {
        self.spare.take().unwrap_or_else(|| {
            loop {
                let (x, y) = (2.0 * self.uniform() - 1.0, 2.0 * self.uniform() - 1.0);
                let square = x * x + y * y;
                if square < 1.0 && square > 0.0 {
                    let factor = (-2.0 * square.ln() / square).sqrt();
                    self.spare = Some(factor * x);
                    return factor * y;
                }
            }
        })
    }

    fn matrices(&mut self, count: usize, rows: usize, columns: usize, gain: f64) -> Kind {
        let deviation = gain / (columns as f64).sqrt();
        (0..count)
            .map(|_| (0..rows * columns).map(|_| (self.normal() * deviation) as f32).collect())
            .collect()
    }

    fn norms(&mut self, count: usize) -> Kind {
        (0..count).map(|_| (0..WIDTH).map(|_| (0.8 + 0.4 * self.uniform()) as f32).collect()).collect()
    }
}

/// One kind of tensor, for each layer that has it.
type Kind = Vec<Vec<f32>>;

/// A model with a classifier of its own.
pub struct Checkpoint {
    vocab: usize,
    hidden: usize,
    /// In the legacy order.
    kinds: [Kind; 13],
}

impl Checkpoint {
    pub fn new(vocab: usize, hidden: usize) -> Self {
        let (mut random, keys) = (RandomState::new(), KV_HEADS * HEAD_SIZE);
        let kinds = [
            random.matrices(1, vocab, WIDTH, 2.4),
            random.norms(LAYERS),
            random.matrices(LAYERS, WIDTH, WIDTH, 1.5),
            random.matrices(LAYERS, keys, WIDTH, 1.5),
            random.matrices(LAYERS, keys, WIDTH, 1.0),
            random.matrices(LAYERS, WIDTH, WIDTH, 1.0),
            random.norms(LAYERS),
            random.matrices(LAYERS, hidden, WIDTH, 1.0),
            random.matrices(LAYERS, WIDTH, hidden, 1.0),
            random.matrices(LAYERS, hidden, WIDTH, 1.0),
            random.norms(1),
            vec![vec![0.0; CONTEXT * HEAD_SIZE]],
            random.matrices(1, vocab, WIDTH, 4.0),
        ];
        Self { vocab, hidden, kinds }
    }

    /// Makes the model answer each token of a chain with the next, whatever came before.
    pub fn recite(&mut self, chains: &[&[usize]]) {
        for (channel, pair) in chains.iter().flat_map(|chain| chain.windows(2)).enumerate() {
            self.kinds[0][0][pair[0] * WIDTH + channel] = 1000.0;
            self.kinds[12][0][pair[1] * WIDTH + channel] = 100.0;
        }
    }

    /// The file of version 0 (legacy), 1 or 2.
    pub fn file(&self, version: i32) -> Vec<u8> {
        let mut sizes = [WIDTH, self.hidden, LAYERS, HEADS, KV_HEADS, self.vocab, CONTEXT].map(|n| n as i32);
        let floats = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        if version == 0 {
            sizes[5] = -sizes[5];
            return [sizes.map(i32::to_le_bytes).concat(), floats(&self.kinds.concat().concat())].concat();
        }
        let mut file =
            [b"24ka", &version.to_le_bytes(), sizes.map(i32::to_le_bytes).as_flattened(), &[0]].concat();
        file.extend(if version == 2 { GROUP as i32 } else { 0 }.to_le_bytes());
        file.resize(256, 0);
        for tensor in [1, 6, 10, 0, 2, 3, 4, 5, 7, 8, 9, 12].iter().flat_map(|&kind| &self.kinds[kind]) {
            if version == 1 || tensor.len() == WIDTH {
                file.extend(floats(tensor));
                continue;
            }
            let scale = |group: &[f32]| group.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
            let scales: Vec<_> = tensor.chunks(GROUP).map(scale).collect();
            let code = |(i, value): (usize, &f32)| (value / scales[i / GROUP]).round_ties_even() as i8 as u8;
            file.extend(tensor.iter().enumerate().map(code));
            file.extend(floats(&scales));
        }
        file
    }
}

/// A `tokenizer.bin` of the three special tokens, the 256 bytes, and then `words`.
pub fn tokenizer_file(words: &[&str]) -> Vec<u8> {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let named = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>();
    let mut file = 8i32.to_le_bytes().to_vec();
    for token in named(&["<unk>", "\n<s>\n", "\n</s>\n"]).into_iter().chain(bytes).chain(named(words)) {
        file.extend([&0f32.to_le_bytes(), &(token.len() as i32).to_le_bytes(), token.as_bytes()].concat());
    }
    file
}
