//! The model of `../model.h`: a character is predicted from the `CONTEXT` characters before it.

pub const CONTEXT: usize = 6;
const HIDDEN: usize = 64;

pub struct Model {
    symbols: usize,
}

impl Model {
    pub fn new(symbols: usize) -> Self {
        Self { symbols }
    }

    /// The input layer, then the output layer, then the output's bias.
    pub fn weight_count(&self) -> usize {
        self.bias_start() + self.symbols
    }

    /// Adds one example's gradients, and returns its loss. The window's last symbol is the truth.
    pub fn add_gradients(&self, weights: &[f32], window: &[u8], gradients: &mut [f32]) -> f32 {
        let inputs: [usize; CONTEXT] = std::array::from_fn(|place| {
            (place * self.symbols + usize::from(window[place])) * HIDDEN
        });
        let output = |symbol: usize| (CONTEXT * self.symbols + symbol) * HIDDEN;
        let truth: usize = window[CONTEXT].into();

        let hidden: [f32; HIDDEN] = std::array::from_fn(|unit| {
            inputs.iter().map(|row| weights[row + unit]).sum::<f32>().tanh()
        });
        let score = |symbol: usize| {
            let products = weights[output(symbol)..].iter().zip(hidden).map(|(w, h)| w * h);
            weights[self.bias_start() + symbol] + products.sum::<f32>()
        };
        let scores: Vec<f32> = (0..self.symbols).map(score).collect();
        let highest: f32 = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - highest).exp()).sum();

        let mut hidden_error: [f32; HIDDEN] = [0.0; HIDDEN];
        for (symbol, score) in scores.iter().enumerate() {
            let error: f32 = (score - highest).exp() / total - f32::from(symbol == truth);
            gradients[self.bias_start() + symbol] += error;
            for unit in 0..HIDDEN {
                gradients[output(symbol) + unit] += error * hidden[unit];
                hidden_error[unit] += error * weights[output(symbol) + unit];
            }
        }
        for row in inputs {
            for unit in 0..HIDDEN {
                gradients[row + unit] += hidden_error[unit] * (1.0 - hidden[unit] * hidden[unit]);
            }
        }
        total.ln() + highest - scores[truth]
    }

    fn bias_start(&self) -> usize {
        (CONTEXT + 1) * self.symbols * HIDDEN
    }
}
