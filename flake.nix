{
  description = "Mamba-2 (SSD) kernels for CUDA and ROCm, as a Hugging Face kernels bundle";

  # For `online` and `dev` alone. Nix fetches it only when one of them is asked for.
  inputs.nixpkgs.url = "github:NixOS/nixpkgs/ec1a11210589d294f0ac99d3290a27e6c73dfa1d";

  # nix/toolchain.lock pins the compilers, and `nix run .#prefetch` puts them in the store.
  outputs =
    { self, nixpkgs }:
    let
      lock = builtins.fromJSON (builtins.readFile ./nix/toolchain.lock);
      forEachSystem = outputs: builtins.mapAttrs (system: _: outputs system) lock;
      buildWith =
        options: system:
        import ./nix/bundle.nix {
          toolchain = import ./nix/toolchain.nix ({ inherit system; locked = lock.${system}; } // options);
        };
      forEachBuild = outputs: forEachSystem (system: outputs (buildWith { } system));
    in
    {
      packages = forEachBuild (build: {
        default = build.bundle build.defaultTargets;
        all = build.bundle build.allTargets;
      });

      checks = forEachBuild (build: {
        audit = build.audit (build.bundle build.defaultTargets);
      });

      # Under `packages` and `devShells`, these would make `nix flake check` fetch nixpkgs.
      legacyPackages = forEachSystem (
        system:
        let
          extras = import ./nix/with_nixpkgs.nix nixpkgs.legacyPackages.${system};
          build = buildWith { inherit (extras) obtain; } system;
        in
        {
          online = build.bundle build.defaultTargets;
          dev = extras.shell;
        }
      );

      apps = forEachSystem (_: {
        prefetch = {
          type = "app";
          # Nix 2.8 aborts on a program whose context is a source and no derivation. Evaluation has copied it already.
          program = builtins.unsafeDiscardStringContext "${./nix}/prefetch.py";
        };
      });
    };
}
