package redpoll

import (
	"maps"
	"math"

	"redpoll/internal/native"
)

// A setting changes the JSON object that the library gets.
type setting = struct{ apply func(native.Options) }

func set(name string, value any) setting {
	return setting{func(options native.Options) { options[name] = value }}
}

// add makes a setting that adds to those of its name.
func add[T any](name string, values ...T) setting {
	return setting{func(options native.Options) {
		earlier, _ := options[name].([]T)
		options[name] = append(earlier, values...)
	}}
}

func collect[O ~setting](list []O) native.Options {
	options := native.Options{}
	for _, option := range list {
		if apply := setting(option).apply; apply != nil {
			apply(options)
		}
	}
	return options
}

// A LoadOption is a setting for [Load]. By default a file is taken as it is.
type LoadOption setting

// SetLoad gives any load option by its name in docs/options.md, with a value that encodes as its JSON.
func SetLoad(name string, value any) LoadOption { return LoadOption(set(name, value)) }

// Memory bounds the bytes of the weights, states, caches and replies. By default they may have what is free.
func Memory(bytes int64) LoadOption { return LoadOption(set("memory", bytes)) }

// Context limits a text to this many tokens.
func Context(tokens int) LoadOption { return LoadOption(set("context", tokens)) }

// ChatTemplate replaces the model's chat template with this Jinja source.
func ChatTemplate(source string) LoadOption { return LoadOption(set("chat_template", source)) }

// Speculate says whether to guess tokens ahead and check them together, as by default. It changes no result.
func Speculate(on bool) LoadOption { return LoadOption(set("speculate", on)) }

// Draft also takes guesses from this small model, which must have the same vocabulary.
func Draft(name string) LoadOption { return LoadOption(set("draft", name)) }

// Quant converts the large matrices to a type such as "Q4_K" or "Q8_0".
func Quant(name string) LoadOption { return LoadOption(set("quant", name)) }

// Threads sets the threads that compute. 0, the default, is one for each physical core.
func Threads(count int) LoadOption { return LoadOption(set("threads", count)) }

// AllLayers is the count for [GPULayers] that puts the whole model on the GPU.
const AllLayers = math.MaxInt32

// GPULayers runs this many layers on a GPU. By default none are.
func GPULayers(count int) LoadOption { return LoadOption(set("gpu_layers", count)) }

// GPU chooses the GPU by a part of its name. It gets every layer, unless [GPULayers] says otherwise.
func GPU(name string) LoadOption { return LoadOption(set("gpu", name)) }

// TokenizerFile replaces the model's tokenizer with "world", "bytes", a file or a folder.
func TokenizerFile(name string) LoadOption { return LoadOption(set("tokenizer", name)) }

// TunedState starts every text of an RWKV model from the tuned state in a file.
func TunedState(path string) LoadOption { return LoadOption(set("tuned_state", path)) }

// LoRA merges a LoRA file into the weights, and may be repeated. An alpha of 0 is the file's own.
func LoRA(path string, alpha float64) LoadOption {
	type lora struct {
		Path  string  `json:"path"`
		Alpha float64 `json:"alpha,omitempty"`
	}
	return LoadOption(add("lora", lora{path, alpha}))
}

// RoleNames writes messages as "Name: text" with these names, such as Raven's "Bob" and "Alice".
func RoleNames(user, assistant string) LoadOption {
	return LoadOption(set("role_names", struct {
		User      string `json:"user"`
		Assistant string `json:"assistant"`
	}{user, assistant}))
}

// MaxBatch sets how many texts are generated at once, 16 by default. Others wait their turn.
func MaxBatch(count int) LoadOption { return LoadOption(set("max_batch", count)) }

// CacheBytes sets the memory for the states of earlier prompts, 512 MiB by default.
func CacheBytes(bytes int64) LoadOption { return LoadOption(set("cache_bytes", bytes)) }

// CacheFolder also keeps those states in a folder, over restarts.
func CacheFolder(path string) LoadOption { return LoadOption(set("cache_folder", path)) }

// An Option is a setting for generating. What is not set comes from the model's recommended settings.
type Option setting

// Set gives any option by its name in docs/options.md, with a value that encodes as its JSON.
func Set(name string, value any) Option { return Option(set(name, value)) }

// MaxTokens limits the generated tokens: by default to 4,096 after messages, and 512 after raw text.
func MaxTokens(count int) Option { return Option(set("max_tokens", count)) }

// Temperature divides the logits. 0 is greedy.
func Temperature(value float64) Option { return Option(set("temperature", value)) }

// TopK keeps this many of the likeliest tokens. 0 keeps all.
func TopK(count int) Option { return Option(set("top_k", count)) }

// TopP keeps the fewest of the likeliest tokens whose probabilities reach p. 1 keeps all.
func TopP(p float64) Option { return Option(set("top_p", p)) }

// MinP keeps the tokens that are at least p times as likely as the likeliest. 0 keeps all.
func MinP(p float64) Option { return Option(set("min_p", p)) }

// TypicalP keeps the most typical tokens whose probabilities reach p. 1 keeps all.
func TypicalP(p float64) Option { return Option(set("typical_p", p)) }

// RepeatPenalty divides the positive logits of recent tokens, and multiplies the negative ones. 1 is off.
func RepeatPenalty(value float64) Option { return Option(set("repeat_penalty", value)) }

// RepeatWindow sets how many tokens are recent for [RepeatPenalty], 64 by default.
func RepeatWindow(count int) Option { return Option(set("repeat_window", count)) }

// PresencePenalty is taken from the logit of every token that has been generated.
func PresencePenalty(value float64) Option { return Option(set("presence_penalty", value)) }

// FrequencyPenalty is taken from a token's logit for each time that it has been generated.
func FrequencyPenalty(value float64) Option { return Option(set("frequency_penalty", value)) }

// PenaltyDecay multiplies the counts of [FrequencyPenalty] after each token. 1 never forgets.
func PenaltyDecay(value float64) Option { return Option(set("penalty_decay", value)) }

// Seed makes the draws repeatable.
func Seed(seed uint64) Option { return Option(set("seed", seed)) }

// Stop also ends the text before any of these strings. It may be repeated.
func Stop(texts ...string) Option { return Option(add("stop", texts...)) }

// StopTokens also ends the text before any of these tokens. It may be repeated.
func StopTokens(tokens ...int) Option { return Option(add("stop_token", tokens...)) }

// Ban never generates these tokens. It may be repeated.
func Ban(tokens ...int) Option { return Option(add("ban", tokens...)) }

// IgnoreEOS never generates the tokens that end a text.
func IgnoreEOS() Option { return Option(set("ignore_eos", true)) }

// LogitBias adds to the logits of tokens.
func LogitBias(biases map[int]float64) Option { return Option(set("logit_bias", maps.Clone(biases))) }

// Thinking says whether a reply to messages starts with reasoning. By default the model decides.
func Thinking(on bool) Option { return Option(set("thinking", on)) }

// ThinkingBudget turns thinking on, and ends it after this many tokens.
func ThinkingBudget(tokens int) Option { return Option(set("thinking_budget", tokens)) }

// Logprobs reports each token's log-probability, with up to 256 of the likeliest alternatives.
func Logprobs(alternatives int) Option { return Option(set("logprobs", alternatives)) }

// PromptLogprobs is [Logprobs] for the prompt's tokens.
func PromptLogprobs(alternatives int) Option { return Option(set("prompt_logprobs", alternatives)) }

// ContinueFinalMessage goes on with the last message, an assistant's, instead of starting another.
func ContinueFinalMessage() Option { return Option(set("continue_final_message", true)) }

// Guidance steers away from what would follow negative, which takes the prompt's place. A system message
// stays. A scale of 1 is off.
func Guidance(scale float64, negative string) Option {
	return Option{func(options native.Options) { options["cfg_scale"], options["negative_prompt"] = scale, negative }}
}

// An EmbedOption is a setting for [Model.Embed]. By default an embedding model pools as it was trained to, and
// any other gives the mean of its tokens' final hidden states, scaled to length 1.
type EmbedOption setting

// PoolLast takes the last token's final hidden state, scaled to length 1.
func PoolLast() EmbedOption { return EmbedOption(set("pooling", "last")) }

// PoolState takes RWKV's whole state after the text, not scaled.
func PoolState() EmbedOption { return EmbedOption(set("pooling", "state")) }

// Truncate cuts a text that is longer than the model's context, which is otherwise an [ErrContextFull].
func Truncate() EmbedOption { return EmbedOption(set("truncate", true)) }
