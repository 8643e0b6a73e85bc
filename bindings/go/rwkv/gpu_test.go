package rwkv_test

import (
	"math"
	"testing"

	"redpoll"
	. "redpoll/internal/testmodels"
	"redpoll/rwkv"
)

func TestTheGPUOptionsMoveLayers(t *testing.T) {
	t.Setenv("REDPOLL_GPU", "software")
	t.Setenv("XDG_RUNTIME_DIR", t.TempDir())
	other := Must(redpoll.Load(Path(t, "rwkv4.bin"), redpoll.GPULayers(redpoll.AllLayers)))
	defer other.Close()
	if other.Info().GPU == "" {
		Skip(t, "there is no software GPU adapter")
	}
	Equal(t, other.Info().GPULayers, 3)
	Fails(t, ErrOf(redpoll.Load(Path(t, "rwkv4.bin"), redpoll.GPULayers(1), redpoll.GPU("no such"))), redpoll.ErrDevice, "no such")

	var onCPU []float32
	for _, each := range []struct {
		options rwkv.RwkvOptions
		layers  int
	}{
		{rwkv.RwkvOptions{GpuOffLoadLayers: 2}, 0},
		{rwkv.RwkvOptions{GpuEnable: true, GpuOffLoadLayers: 2}, 2},
		{rwkv.RwkvOptions{GpuEnable: true}, 3},
	} {
		model := load(t, Path(t, "rwkv4.bin"), each.options)
		Equal(t, Must(rwkv.GPULayers(model)), each.layers)
		state := Must(model.InitState("ab"))
		Check(state.LoadState(Must(state.SaveState())))
		hidden := Must(state.GetEmbedding("cd", true))
		if onCPU == nil {
			onCPU = hidden
		}
		for index, value := range hidden {
			if !(math.Abs(float64(value-onCPU[index])) < 1e-3) {
				t.Fatalf("with %d layers on the GPU, %v is %v", each.layers, onCPU[index], value)
			}
		}
	}
}
