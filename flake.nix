{
  description = "Mamba-2 (SSD) scan and GEMM kernels for CUDA and ROCm, as a Hugging Face kernels bundle";

  # There are no inputs: nix/toolchain.lock pins the compilers, and `nix run .#prefetch` puts them in the store.
  outputs =
    { self }:
    let
      lock = builtins.fromJSON (builtins.readFile ./nix/toolchain.lock);
      forEachSystem =
        outputs:
        builtins.mapAttrs (
          system: locked:
          outputs (import ./nix/bundle.nix { toolchain = import ./nix/toolchain.nix { inherit system locked; }; })
        ) lock;
    in
    {
      packages = forEachSystem (build: {
        default = build.bundle build.defaultTargets;
        all = build.bundle build.allTargets;
      });

      checks = forEachSystem (build: {
        audit = build.audit (build.bundle build.defaultTargets);
      });

      apps = forEachSystem (_: {
        prefetch = {
          type = "app";
          # Nix 2.8 aborts on a program whose context is a source and no derivation. Evaluation has copied it already.
          program = builtins.unsafeDiscardStringContext "${./nix}/prefetch.py";
        };
      });
    };
}
