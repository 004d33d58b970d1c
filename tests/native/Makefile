# Builds csrc/ with no Python, once for each way of checking it. The top Makefile calls this one.
ROOT    := ../..
BUILD   ?= $(ROOT)/build/native
CLANG   ?= clang++-19
FUZZ_SECONDS ?= 20
# It has AVX2 and PCLMULQDQ. qemu warns of the features that are taken off here.
HASWELL := Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid
# The stand-ins need VPCLMULQDQ, and are of no use where AVX-512 itself runs.
EMULATE_AVX512 := $(shell grep -sw -m 1 vpclmulqdq /proc/cpuinfo | grep -vw avx512vbmi)

CORE  := $(filter-out bindings/% miracl/%,$(subst $(ROOT)/csrc/,,$(wildcard $(ROOT)/csrc/*/*.cpp)))
TESTS := $(wildcard test_*.cpp probe_*.cpp)
WIDE  := curve/dispatch.o curve/gls254_avx512.o curve/ifma.o
FLAGS := -std=c++20 -pthread -Wall -Wextra -Werror -I$(ROOT)/csrc
vpath %.cpp $(ROOT)/csrc

# The flags of setup.py, so that the constant-time check sees the code that users run.
RELEASE := -O3 $(shell $(CXX) -mmove-max=512 -E -x c++ /dev/null > /dev/null 2>&1 && echo -mmove-max=512 -mstore-max=512)
CHECKED := -O1 -g1 -DPCMM_CHECK_RANGES -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all

plain    := $(CXX) $(RELEASE)
arm      := aarch64-linux-gnu-g++ -O3 -static
address  := $(CLANG) $(CHECKED) -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp
thread   := $(CLANG) -O1 -g1 -fsanitize=thread
avx512   := $(CXX) -O1 -mavx2 -mpclmul -Wno-psabi -include emulated_avx512.hpp
valgrind := $(CXX) $(RELEASE) -g1 -DPCMM_SECRETS_VALGRIND
memory   := $(CLANG) -O3 -g1 -fsanitize=memory -fno-sanitize-memory-param-retval -DPCMM_SECRETS_MSAN

define objects
$(BUILD)/$1/%.o: %.cpp Makefile
	@mkdir -p $$(@D)
	@$($1) $(FLAGS) -MMD -c $$< -o $$@
endef

define programs
$(BUILD)/$1/tests: $(patsubst %.cpp,$(BUILD)/$1/%.o,$(CORE) $(TESTS))
	@$($1) -pthread $$^ -o $$@
$(BUILD)/$1/constant_time: $(patsubst %.cpp,$(BUILD)/$1/%.o,$(CORE) constant_time.cpp)
	@$($1) -pthread $$^ -o $$@
endef
VARIANTS := plain arm address thread valgrind memory
$(foreach name,$(VARIANTS) avx512,$(eval $(call objects,$(name))))
$(foreach name,$(VARIANTS),$(eval $(call programs,$(name))))
-include $(wildcard $(BUILD)/*/*.d $(BUILD)/*/*/*.d)

$(BUILD)/address/fuzz_%: $(patsubst %.cpp,$(BUILD)/address/%.o,$(CORE)) $(BUILD)/address/fuzz_%.o
	@$(address) -fsanitize=fuzzer -pthread $^ -o $@

.PHONY: native avx512 arm no-avx sanitizers constant-time fuzz
.SECONDARY:

native: $(BUILD)/plain/tests $(if $(EMULATE_AVX512),avx512)
	$<

# qemu has no AVX-512, so its two backends are built again over stand-ins for the instructions.
$(BUILD)/avx512/tests: $(WIDE:%=$(BUILD)/avx512/%) \
    $(addprefix $(BUILD)/plain/,$(filter-out $(WIDE),$(patsubst %.cpp,%.o,$(CORE) $(TESTS))))
	@$(plain) -pthread $^ -o $@

avx512: $(BUILD)/avx512/tests
	PCMM_EXPECT=avx2,gls254-avx2,gls254-avx512,gls254-pclmul,gls254-portable,ifma,portable \
	  $< --source-file-exclude='*test_field*'

arm: $(BUILD)/arm/tests
	PCMM_EXPECT=gls254-pmull,gls254-portable,neon,portable qemu-aarch64 -cpu cortex-a76 $<

no-avx: $(BUILD)/plain/tests
	PCMM_EXPECT=gls254-portable,portable qemu-x86_64 -cpu Nehalem $<
	PCMM_EXPECT=avx2,gls254-pclmul,gls254-portable,portable qemu-x86_64 -cpu $(HASWELL) $< --test-case='*crrl*,*tile*'

sanitizers: $(BUILD)/address/tests $(BUILD)/thread/tests
	$(BUILD)/address/tests
	$(BUILD)/thread/tests --test-case='*thread*'

constant-time: $(BUILD)/valgrind/constant_time $(BUILD)/memory/constant_time
	./constant_time.sh 'portable avx2 gls254-portable gls254-pclmul' valgrind --quiet --error-exitcode=99 $(word 1,$^)
	./constant_time.sh 'ifma gls254-avx2 gls254-avx512' env MSAN_OPTIONS=exitcode=99 $(word 2,$^)

fuzz: fuzz-points fuzz-programs
fuzz-%: $(BUILD)/address/fuzz_%
	$< -seed=1 -max_len=400 -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$(BUILD)/
