"""Files that are known and not read: what each is, and the way out."""

import os
import re

_UNPACK = "Unpack it first."
_AGAIN = "Download it again."
_BIO_FORMATS = "Convert it with Bio-Formats: bfconvert for OME-TIFF, or bioformats2raw for OME-Zarr."
_ITK = "Convert it with SimpleITK: sitk.WriteImage(sitk.ReadImage(path), 'image.nii.gz')."
_MAGICK = "Convert it to PNG or TIFF, as with ImageMagick's magick."
_FFMPEG = "Write its frames to a folder, and open that: ffmpeg -i VIDEO frames/%06d.png"
_ARRAY = "and give vf.open the array or save it as .npy."

# By how the content starts, whatever its letter case: what it is, and the way out.
_BY_CONTENT = {
    rb"version https://git-lfs": ("a Git LFS pointer, not the image itself", "Run: git lfs pull"),
    rb"/annex/objects/": ("a git-annex pointer, not the image itself", "Run: git annex get"),
    rb"\s*(<!doctype html|<html)": ("an HTML page, probably an error or a login page saved by a download", _AGAIN),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": ("a PyTorch file", f"Load it with torch.load, {_ARRAY}"),
    rb"PK\x03\x04": ("a ZIP archive without NumPy arrays", _UNPACK),
    rb"\x1f\x8b": ("a gzip file that holds no NIfTI image", _UNPACK),
    rb"7z\xbc\xaf": ("a 7-Zip archive", _UNPACK),
    rb"Rar!": ("a RAR archive", _UNPACK),
    rb"BZh\d1AY": ("a bzip2 file", _UNPACK),
    rb"\xfd7zXZ": ("an xz file", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"OLYMPUSRAWFORMAT": ("an Olympus OIR file", _BIO_FORMATS),
    rb"SIS\0": ("an Olympus ETS file, a part of a VSI slide", _BIO_FORMATS),
    rb"DCIMG": ("a Hamamatsu DCIMG file", _BIO_FORMATS),
    rb".\sics_version|\t\r?\nics_version": ("an ICS header", _BIO_FORMATS),
    rb"# (AmiraMesh|Avizo)": ("an Amira or Avizo file", _BIO_FORMATS),
    rb"<DataObject ObjectType=.DPUfsImport": ("a Philips iSyntax slide", "Convert it with isyntax2raw."),
    rb"CDF[\x01\x02\x05]": ("a classic NetCDF or MINC 1 file", "Convert it with nccopy -k nc4, or with mnc2nii."),
    rb"\x0e\x03\x13\x01": ("an HDF4 file", "Convert it with h4toh5."),
    rb"MATLAB 5\.0 MAT": ("a MATLAB file older than 7.3", f"Load it with scipy.io.loadmat, {_ARRAY}"),
    rb"# vtk DataFile": ("a VTK file", _ITK),
    rb"(<\?xml[^>]*>\s*)?<VTKFile": ("a VTK XML file", "Convert it to MetaImage with ParaView or vtkMetaImageWriter."),
    rb".{252}(\xef\xff\xe9\xb0|\x2a\xe3\x89\xb8)": ("a GIPL file", _ITK),
    rb"CTDATA-HEADER_V1|AIMDATA_V0": ("a Scanco file", "Convert it with ITK's itk-ioscanco."),
    rb"MATRIX7": ("an ECAT file", "Convert it with dcm2niix."),
    rb"# === DATA DESCRIPTION FILE": ("a Philips PAR/REC header", "Convert it with dcm2niix or parrec2nii."),
    rb"\s*!INTERFILE": ("an Interfile header", "Convert it with medcon -c nifti."),
    rb"\s*type\s*=\s*(string|integer|float)-attribute": ("an AFNI header", "Convert it with 3dAFNItoNIFTI."),
    rb"mrtrix image": ("an MRtrix image", "Convert it to NIfTI with mrconvert."),
    rb"\x76\x2f\x31\x01": ("an OpenEXR picture", _MAGICK),
    rb"\xff\x0a|\0\0\0\x0cJXL ": ("a JPEG XL picture", "Convert it to PNG with djxl."),
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": ("a JPEG 2000 picture", _MAGICK),
    rb".{4}ftyp(hei|hev|mif1|msf1|avi[fs])": ("a HEIF or AVIF picture", _MAGICK),
    rb"8BPS": ("a Photoshop file", _MAGICK),
    rb"P[1-6f]\s+[\d#]": ("a Netpbm picture", _MAGICK),
    rb"%PDF-": ("a PDF document", "Take its pictures out with pdfimages."),
    rb".{4}ftyp|RIFF.{4}AVI |\x1a\x45\xdf\xa3": ("a video", _FFMPEG),
    rb"\x80[\x02-\x05]": ("a pickle, which can run code", f"If you trust it, load it yourself, {_ARRAY}"),
}
# Formats with no mark of their own, or one that others share.
_BY_SUFFIX = {
    (".nd2",): ("damaged, or a Nikon ND2 file of the old kind that holds JPEG 2000", _BIO_FORMATS),
    (".oib", ".oif"): ("an Olympus FluoView file", _BIO_FORMATS),
    (".zvi",): ("a Zeiss ZVI file", _BIO_FORMATS),
    (".txm", ".txrm"): ("a Zeiss Xradia file", _BIO_FORMATS),
    (".dm3", ".dm4"): ("a Gatan DigitalMicrograph file", _BIO_FORMATS),
    (".pic",): ("a Bio-Rad PIC file", _BIO_FORMATS),
    (".brik",): ("the data of an AFNI image", "Convert it with 3dAFNItoNIFTI."),
    (".sgy", ".segy"): ("a SEG-Y file", f"Load it with segyio, {_ARRAY}"),
    (".raw", ".zraw"): ("voxels without a header", "Open the .mhd or .nhdr beside it, or give vf.open an np.memmap."),
}
# Folders, by a file that they hold.
_BY_MEMBER = {
    "info": ("a Neuroglancer precomputed store", "Open it with tensorstore, and give vf.open the result."),
    "2dseq": ("a Bruker ParaVision scan", "Convert it with brkraw."),
}


def described_file(path: str, head: bytes) -> str | None:
    """The rest of a sentence that starts with the file's name; None if it is of no known format."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    found = [what for start, what in _BY_CONTENT.items() if re.match(start, head, re.IGNORECASE | re.DOTALL)]
    found += [what for suffixes, what in _BY_SUFFIX.items() if path.lower().endswith(suffixes)]
    return "is {}. {}".format(*found[0]) if found else None


def described_folder(paths: tuple[str, ...]) -> str | None:
    names = set(map(os.path.basename, paths))
    return next((f"is {kind}. {way_out}" for name, (kind, way_out) in _BY_MEMBER.items() if name in names), None)
