package native

import (
	"encoding/json"
	"reflect"
	"strings"
	"unicode/utf8"
)

// Options are named as docs/c.md names them.
type Options map[string]any

func (o Options) encode() (string, error) {
	fields := make(map[string]json.RawMessage, len(o))
	// One at a time, so that an error names its option.
	for name, value := range o {
		encoded, err := encode(value, "the option "+name)
		if err != nil {
			return "", err
		}
		fields[name] = json.RawMessage(encoded)
	}
	encoded, err := json.Marshal(fields)
	return string(encoded), err
}

// encode refuses a string that is not UTF-8, which json.Marshal would silently change.
func encode(value any, what string) (string, error) {
	if !isUTF8(reflect.ValueOf(value)) {
		return "", Errorf(ErrInvalidArgument, "a string in %s is not UTF-8", what)
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return "", Errorf(ErrInvalidArgument, "%s: %v", what, err)
	}
	return string(encoded), nil
}

func isUTF8(value reflect.Value) bool {
	var count int
	var part func(int) reflect.Value
	switch value.Kind() {
	case reflect.String:
		return utf8.ValidString(value.String())
	case reflect.Slice:
		count, part = value.Len(), value.Index
	case reflect.Struct:
		count, part = value.NumField(), value.Field
	}
	for index := range count {
		if !isUTF8(part(index)) {
			return false
		}
	}
	return true
}

// checkPaths refuses a path that C would cut short.
func checkPaths(paths ...string) error {
	for _, path := range paths {
		if strings.ContainsRune(path, 0) {
			return Errorf(ErrInvalidArgument, "the path %q has a zero byte", path)
		}
	}
	return nil
}
