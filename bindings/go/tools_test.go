package redpoll_test

import (
	"encoding/json"
	"strings"
	"testing"

	"redpoll"
	. "redpoll/internal/testmodels"
)

const schema = `{"type": "object", "properties": {"bird": {"const": "wren"}}, "required": ["bird"], "additionalProperties": false}`

func assertFitsSchema(t *testing.T, text string) {
	var value map[string]string
	Check(json.Unmarshal([]byte(text), &value))
	Equal(t, value, map[string]string{"bird": "wren"})
}

func TestARandomModelKeepsToASchema(t *testing.T) {
	model := load(t, Path(t, "world.bin"))
	assertFitsSchema(t, Must(model.Generate(t.Context(), "a", append(seeded(200), redpoll.JSONSchema(schema))...)).Text)
	object := Must(model.Generate(t.Context(), "a", append(seeded(4), redpoll.JSONObject())...)).Text
	Equal(t, strings.HasPrefix(strings.TrimSpace(object), "{"), true)
	Fails(t, ErrOf(model.Generate(t.Context(), "a", redpoll.JSONSchema("{"))), redpoll.ErrInvalidArgument, "schema")
}

func TestAConversationCallsAToolAndReadsItsResult(t *testing.T) {
	model := load(t, Path(t, "world.bin"))
	tools := redpoll.Tools(redpoll.Tool{Name: "spot", Description: "Looks for a bird.", Parameters: schema})
	for _, name := range []string{"", "spot"} {
		chat := Must(model.NewConversation())
		options := append(seeded(200), tools, redpoll.RequireTool(name), redpoll.ParallelToolCalls(false))
		reply := Must(chat.Say(t.Context(), "Look.", options...))
		call := reply.ToolCalls[0]
		Equal(t, []any{reply.FinishReason, len(reply.ToolCalls), call.Name}, []any{"tool_calls", 1, "spot"})
		assertFitsSchema(t, call.Arguments)

		result := redpoll.ToolResult(call.ID, "Seen.")
		got := Must(chat.Reply(t.Context(), []redpoll.Message{result}, append(seeded(2), tools)...))
		history := Must(chat.Messages())[:3]
		Equal(t, []any{history[1].ToolCalls, history[2]}, []any{reply.ToolCalls, result})
		Equal(t, got.Logprobs, Must(model.Chat(t.Context(), history, append(seeded(2), tools)...)).Logprobs)
	}
}
