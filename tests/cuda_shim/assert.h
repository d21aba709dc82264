// A failed device assertion becomes the launch's error, rather than ending the test process.
#undef assert
namespace shim {
void fail_assertion();
}
#define assert(condition) ((condition) ? void() : shim::fail_assertion())
