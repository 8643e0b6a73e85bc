// Command table runs the requests that every front end must answer alike, for test_front_ends.py.
//
// It reads a JSON object with a model, its options and the requests, and prints a list of results.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"redpoll"
)

type job struct {
	Model   string
	Options struct {
		Quant        string
		Context      int
		Speculate    *bool
		Memory       int64
		ChatTemplate string                            `json:"chat_template"`
		RoleNames    *struct{ User, Assistant string } `json:"role_names"`
	}
	Requests []struct {
		Prompt   string
		Messages []redpoll.Message
		Options  map[string]json.RawMessage
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// with makes an option of a JSON value, through the package's own function for it.
func with[T any](option func(T) redpoll.Option) func(json.RawMessage) redpoll.Option {
	return func(encoded json.RawMessage) redpoll.Option {
		var value T
		check(json.Unmarshal(encoded, &value))
		return option(value)
	}
}

var named = map[string]func(json.RawMessage) redpoll.Option{
	"max_tokens":          with(redpoll.MaxTokens),
	"seed":                with(redpoll.Seed),
	"temperature":         with(redpoll.Temperature),
	"top_k":               with(redpoll.TopK),
	"top_p":               with(redpoll.TopP),
	"min_p":               with(redpoll.MinP),
	"typical_p":           with(redpoll.TypicalP),
	"repeat_penalty":      with(redpoll.RepeatPenalty),
	"repeat_window":       with(redpoll.RepeatWindow),
	"presence_penalty":    with(redpoll.PresencePenalty),
	"frequency_penalty":   with(redpoll.FrequencyPenalty),
	"penalty_decay":       with(redpoll.PenaltyDecay),
	"logit_bias":          with(redpoll.LogitBias),
	"logprobs":            with(redpoll.Logprobs),
	"thinking_budget":     with(redpoll.ThinkingBudget),
	"parallel_tool_calls": with(redpoll.ParallelToolCalls),
	"stop":                with(func(texts []string) redpoll.Option { return redpoll.Stop(texts...) }),
	"stop_token":          with(func(tokens []int) redpoll.Option { return redpoll.StopTokens(tokens...) }),
	"ignore_eos":          with(func(bool) redpoll.Option { return redpoll.IgnoreEOS() }),
}

func load(j job) (*redpoll.Model, error) {
	options := []redpoll.LoadOption{redpoll.Threads(1)}
	if j.Options.Quant != "" {
		options = append(options, redpoll.Quant(j.Options.Quant))
	}
	if j.Options.Context != 0 {
		options = append(options, redpoll.Context(j.Options.Context))
	}
	if j.Options.Memory != 0 {
		options = append(options, redpoll.Memory(j.Options.Memory))
	}
	if j.Options.Speculate != nil {
		options = append(options, redpoll.Speculate(*j.Options.Speculate))
	}
	if j.Options.ChatTemplate != "" {
		options = append(options, redpoll.ChatTemplate(j.Options.ChatTemplate))
	}
	if names := j.Options.RoleNames; names != nil {
		options = append(options, redpoll.RoleNames(names.User, names.Assistant))
	}
	return redpoll.Load(j.Model, options...)
}

func main() {
	var j job
	check(json.NewDecoder(os.Stdin).Decode(&j))
	model, err := load(j)
	check(err)
	var results []any
	for _, request := range j.Requests {
		var options []redpoll.Option
		for name, value := range request.Options {
			if option, ok := named[name]; ok {
				options = append(options, option(value))
			} else {
				options = append(options, redpoll.Set(name, value))
			}
		}
		events := model.GenerateStream(context.Background(), request.Prompt, options...)
		if request.Messages != nil {
			events = model.ChatStream(context.Background(), request.Messages, options...)
		}
		// The calls in a result are those that were streamed.
		var calls []redpoll.ToolCall
		for event, err := range events {
			switch {
			case err != nil:
				results = append(results, map[string]string{"error": err.Error()})
			case event.ToolCall != nil:
				calls = append(calls, *event.ToolCall)
			case event.ToolArguments != "":
				calls[len(calls)-1].Arguments += event.ToolArguments
			case event.Completion != nil:
				event.Completion.ToolCalls = calls
				results = append(results, event.Completion)
			}
		}
	}
	check(json.NewEncoder(os.Stdout).Encode(results))
}
