package redpoll_test

import (
	"path/filepath"
	"sync"
	"testing"

	"redpoll"
	. "redpoll/internal/testmodels"
)

func TestAConversationItsForkAndItsFileEqualChat(t *testing.T) {
	for _, name := range []string{"rwkv7.bin", "llama"} {
		model, path := load(t, Path(t, name), redpoll.CacheBytes(0)), filepath.Join(t.TempDir(), "chat.state")
		chat := Must(model.NewConversation(redpoll.System("Be brief.")))
		_, first := gather(t, chat.SayStream(t.Context(), "One", seeded(6)...))
		history := []redpoll.Message{redpoll.System("Be brief."), redpoll.User("One"), redpoll.Assistant(first.Text)}
		want := Must(model.Chat(t.Context(), append(history, redpoll.User("Two")), seeded(6)...))
		Check(chat.Save(path))
		for _, each := range []*redpoll.Conversation{chat, Must(chat.Fork()), Must(model.LoadConversation(path))} {
			Equal(t, Must(each.Messages()), history)
			got := Must(each.Say(t.Context(), "Two", seeded(6)...))
			Equal(t, got.Logprobs, want.Logprobs)
			Equal(t, got.CachedTokens > 0, true)
			Check(each.Close())
			Fails(t, ErrOf(each.Fork()), redpoll.ErrClosed, "")
		}
		Fails(t, ErrOf(load(t, Path(t, "rwkv4.bin")).LoadConversation(path)), redpoll.ErrInvalidArgument, "chat.state")
	}
}

func TestOnlyACompleteReplyChangesAConversation(t *testing.T) {
	chat := Must(load(t, Scripted(t, "yes"+End)).NewConversation())
	for range chat.SayStream(t.Context(), "abandoned") {
		Equal(t, len(Must(chat.Messages())), 0)
		break
	}
	Fails(t, ErrOf(chat.Say(t.Context(), "refused", redpoll.TopP(2))), redpoll.ErrInvalidArgument, "top_p")
	for event := range chat.SayStream(t.Context(), "1") {
		if event.Completion != nil {
			Must(chat.Say(t.Context(), "2"))
		}
	}
	yes := redpoll.Assistant("yes")
	Equal(t, Must(chat.Messages()), []redpoll.Message{redpoll.User("1"), yes, redpoll.User("2"), yes})

	var last error
	for _, last = range chat.SayStream(t.Context(), "closed") {
		Check(chat.Close())
	}
	Fails(t, last, redpoll.ErrClosed, "")
}

func TestGoroutinesLoseNoTurn(t *testing.T) {
	chat := Must(load(t, Path(t, "rwkv7.bin")).NewConversation())
	var group sync.WaitGroup
	for range 8 {
		group.Add(1)
		go func() {
			defer group.Done()
			Must(chat.Say(t.Context(), "a", seeded(3)...))
			Equal(t, len(Must(Must(chat.Fork()).Messages()))%2, 0)
		}()
	}
	group.Wait()
	Equal(t, len(Must(chat.Messages())), 16)
}
