// Derain raw RGB frames from standard input with OpenVINO. See docs/integration.md.
#include <cstdio>
#include <cstring>
#include <openvino/openvino.hpp>

int main(int argc, char** argv) {
    if (argc != 2) {
        std::fprintf(stderr, "usage: %s standalone/video.onnx <rainy.rgb >clean.rgb\n", argv[0]);
        return 2;
    }
    ov::Core core;
    // Newer processors default to bfloat16, which is too coarse for the float layers.
    auto model = core.compile_model(argv[1], "CPU", ov::hint::inference_precision(ov::element::f32));
    auto request = model.create_infer_request();
    ov::Tensor frame = request.get_tensor("frame"), state = request.get_tensor("state");
    std::memset(state.data(), 0, state.get_byte_size());

    bool has_frame = true;
    for (size_t index = 0; has_frame; ++index) {
        // At the end of the input the last frame runs again, which returns its result.
        size_t byte_count = std::fread(frame.data(), 1, frame.get_byte_size(), stdin);
        has_frame = byte_count > 0;
        if (has_frame && byte_count < frame.get_byte_size()) {
            std::fprintf(stderr, "Incomplete frame: %zu of %zu bytes. Check the frame size.\n",
                         byte_count, frame.get_byte_size());
            return 1;
        }
        request.infer();
        request.get_tensor("next_state").copy_to(state);
        ov::Tensor image = request.get_tensor("image");  // "sigma" is its uncertainty
        if (index > 0) {  // each call returns the previous call's frame
            std::fwrite(image.data(), image.get_byte_size(), 1, stdout);
        }
    }
}
