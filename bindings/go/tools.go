package redpoll

// JSONSchema makes the answer a JSON value that fits this schema, unless the token limit cuts it short.
func JSONSchema(schema string) Option { return Option(set("json_schema", schema)) }

// JSONObject is [JSONSchema] for any object.
func JSONObject() Option { return Option(set("json_object", true)) }

// A Tool is a function that the model may call.
type Tool struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	// Parameters is the JSON Schema of the object that holds its arguments, or empty if it has none.
	Parameters string `json:"parameters"`
	// Strict refuses a schema with a keyword that cannot be enforced. Otherwise that keyword is loosened.
	Strict bool `json:"strict,omitempty"`
}

// A ToolCall is the model's call of a [Tool].
type ToolCall struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	// Arguments is JSON that fits the tool's parameters.
	Arguments string `json:"arguments"`
}

// ToolResult makes the message that answers a call.
func ToolResult(callID, content string) Message {
	return Message{Role: "tool", Content: content, ToolCallID: callID}
}

// Tools offers tools in a reply to messages. It may be repeated.
func Tools(tools ...Tool) Option { return Option(add("tools", tools...)) }

// RequireTool makes the model call the tool of this name, or with an empty name any of them.
func RequireTool(name string) Option {
	if name == "" {
		return Option(set("tool_choice", "required"))
	}
	return Option(set("tool_choice", map[string]string{"name": name}))
}

// AllowedTools lets the model call only these of the tools that it is shown.
func AllowedTools(names ...string) Option { return Option(add("allowed_tools", names...)) }

// ParallelToolCalls says whether a reply may make several calls, as it may by default.
func ParallelToolCalls(on bool) Option { return Option(set("parallel_tool_calls", on)) }
