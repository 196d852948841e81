/* ONNX Runtime finds operators only through this symbol of a shared library. Python sets the target. */
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

EXPORT void *(*target)(void *options, void *api);
EXPORT void *RegisterCustomOps(void *options, void *api) { return target(options, api); }
