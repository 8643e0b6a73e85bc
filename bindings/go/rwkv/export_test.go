package rwkv

// GPULayers tells how many of a loaded model's layers are on a GPU.
func GPULayers(m *RwkvModel) (int, error) {
	var info struct {
		Layers int `json:"gpu_layers"`
	}
	err := m.loaded.Info(&info)
	return info.Layers, err
}
