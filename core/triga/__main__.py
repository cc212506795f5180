from triga.cli import main

raise SystemExit(main())
