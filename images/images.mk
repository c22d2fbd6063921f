# Building and pushing the images. docs/reference/images.md describes the variables.

IMAGES ?= operator angel-vllm-cpu angel-deepspeed-cpu angel-vllm angel-deepspeed
LOCAL_REGISTRY := localhost/llmservice
REGISTRY ?= $(LOCAL_REGISTRY)
TAG ?= $(shell sed -n 's/^appVersion: //p' charts/llmservice/Chart.yaml)
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)

# Provenance has a timestamp, which would give an unchanged image a new ID.
BUILD_docker := docker build --provenance=false
BUILD_buildah := buildah build --layers --isolation chroot
STORE_docker := docker-daemon
STORE_buildah := containers-storage

# A build cannot read host directories, so the first in PIP_FIND_LINKS is passed as a build context.
WHEELS := $(firstword $(wildcard $(PIP_FIND_LINKS)))
BUILD_ARGS := BASE_IMAGE VLLM_IMAGE PIP_INDEX_URL
CERTIFICATES ?= $(SSL_CERT_FILE)
comma := ,

IMAGE_FLAGS = $(foreach name,$(BUILD_ARGS),$(if $($(name)),--build-arg '$(name)=$($(name))')) \
	$(if $(CERTIFICATES),--secret 'id=certificates$(comma)src=$(CERTIFICATES)') \
	$(if $(NETRC),--secret 'id=netrc$(comma)src=$(NETRC)')

image-angel-vllm: DOCKERFILE := images/gpu.Dockerfile
# Whether torch's CPU build is reachable is decided with uv, unless TORCH_SOURCE is given.
ifeq ($(origin TORCH_SOURCE),file)
image-angel-vllm-cpu image-angel-deepspeed-cpu: | $(UV)
endif
image-angel-vllm-cpu image-angel-deepspeed-cpu: IMAGE_FLAGS += $(if $(WHEELS),--build-context 'wheels=$(WHEELS)') \
	--build-arg 'TORCH_SOURCE=$(subst $(WHEELS),$(if $(WHEELS),/wheels),$(TORCH_SOURCE))'

# An empty value selects PyPI's build.
ifneq ($(origin CUDA_TORCH_SOURCE),undefined)
image-angel-deepspeed: IMAGE_FLAGS += --build-arg 'CUDA_TORCH_SOURCE=$(CUDA_TORCH_SOURCE)'
endif

.PHONY: images push

images: $(addprefix image-,$(IMAGES))

image-%:
	$(BUILD_$(BUILDER)) --file $(or $(DOCKERFILE),images/Dockerfile) --target $* \
		--tag '$(REGISTRY)/$*:$(TAG)' $(strip $(IMAGE_FLAGS)) .

push: $(addprefix push-,$(IMAGES))

ifdef ARCHIVE
# Layers that the archive has already are not written again, and none is compressed.
push-%: image-%
	mkdir -p '$(ARCHIVE)'
	skopeo copy --dest-oci-accept-uncompressed-layers \
		'$(STORE_$(BUILDER)):$(REGISTRY)/$*:$(TAG)' 'oci:$(ARCHIVE):$(REGISTRY)/$*:$(TAG)'
else
push-%: image-%
	$(BUILDER) push '$(REGISTRY)/$*:$(TAG)'

ifneq ($(and $(filter push%,$(MAKECMDGOALS)),$(filter $(LOCAL_REGISTRY),$(REGISTRY))),)
$(error REGISTRY is the local default; use make push REGISTRY=registry.example/llm, or ARCHIVE=DIRECTORY)
endif
endif
